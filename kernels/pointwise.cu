// Elementwise operations that could not be fused into an adjacent kernel. All are memory-bound.
#include "pixels.cuh"

struct PixelsInArgs {
    PixelsIn pixels;
    const Chunk* prefix;
    RunState* run;
    Extent size;
};

TNET_KERNEL(pixels_in, ELEMENTWISE_BLOCK_SIZE, 3, PixelsInArgs) {
    sync_grid_dependency();
    OverflowDetector detector;
    args.pixels.visit_samples(args.run, [&](const auto* samples) {
        args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
            const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
            const Chunk prefix = args.prefix ? ptx::load_global(args.prefix + index) : make_zero_chunk();
            const Chunk chunk =
                args.pixels.read(samples, image * args.size.get_area() + chunk_index / 2, get_first_channel(), prefix);
            ptx::store_global(args.pixels.output + index, detector.check(chunk));
        });
    });
    detector.report(args.run);
}

struct PixelsOutArgs {
    PixelsOut pixels;
    const Chunk* input;
    Extent size;
};

TNET_KERNEL(pixels_out, ELEMENTWISE_BLOCK_SIZE, 4, PixelsOutArgs) {
    sync_grid_dependency();
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const Chunk chunk = ptx::load_global(args.input + args.size.get_chunk_index(image, blockIdx.y, chunk_index));
        args.pixels.write(image * args.size.get_area() + chunk_index / 2, get_first_channel(), chunk);
    });
}

struct WeightedSumArgs {
    const Chunk* inputs[2];
    Factor factors[2];
    Chunk* output;
    RunState* run;
    Extent size;
};

TNET_KERNEL(weighted_sum, ELEMENTWISE_BLOCK_SIZE, 4, WeightedSumArgs) {
    sync_grid_dependency();
    const FloatChunk first_factor = args.factors[0].load_chunk(get_first_channel()),
                     second_factor = args.factors[1].load_chunk(get_first_channel());
    OverflowDetector detector;
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
        const Chunk first = ptx::load_global(args.inputs[0] + index), second = ptx::load_global(args.inputs[1] + index);
        ptx::store_global(args.output + index,
                          detector.check(compute_weighted_sum(first, first_factor, second, second_factor)));
    });
    detector.report(args.run);
}

// The backward pass of one term of a weighted sum. It optionally stores `gradient * factor` through `epilogue`, and
// optionally reduces `gradient * input` into `partials`.
struct TermGradient {
    Factor factor;
    Epilogue epilogue;
    const Chunk* input;
    float* partials;
};

struct WeightedSumBackwardArgs {
    const Chunk* gradient;
    TermGradient term_gradients[2];
    RunState* run;
    Extent size, gradient_size;  // The gradient may have further channels, which are dropped.
};

TNET_KERNEL(weighted_sum_backward, ELEMENTWISE_BLOCK_SIZE, 3, WeightedSumBackwardArgs) {
    sync_grid_dependency();
    const FloatChunk factors[2] = {args.term_gradients[0].factor.load_chunk(get_first_channel()),
                                   args.term_gradients[1].factor.load_chunk(get_first_channel())};
    FloatChunk sums[2] = {};
    OverflowDetector detector;
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
        const FloatChunk gradient =
            load_values(args.gradient + args.gradient_size.get_chunk_index(image, blockIdx.y, chunk_index));
        Chunk inputs[2];
#pragma unroll
        for (int term = 0; term < 2; ++term) {
            inputs[term] = args.term_gradients[term].input ? ptx::load_global(args.term_gradients[term].input + index)
                                                           : make_zero_chunk();
        }
#pragma unroll
        for (int term = 0; term < 2; ++term) {
            const TermGradient& term_gradient = args.term_gradients[term];
            const FloatChunk input = unpack_chunk(inputs[term]);
            sums[term] = generate_elements(
                [&](int element) { return sums[term][element] + gradient[element] * input[element]; });
            if (!term_gradient.epilogue.output) continue;
            const FloatChunk scaled =
                generate_elements([&](int element) { return gradient[element] * factors[term][element]; });
            term_gradient.epilogue.store(index, scaled, term_gradient.input, inputs[term], detector);
        }
    });
    detector.report(args.run);
#pragma unroll
    for (int term = 0; term < 2; ++term) {
        if (args.term_gradients[term].partials) store_channel_sums(args.term_gradients[term].partials, sums[term]);
    }
}

struct AddFactorGradientArgs {
    const float* partials;
    float* gradient;
    uint32_t splits, channels, stride, padding;
};

// One block per channel or, if `stride` is 0, one block in total.
TNET_KERNEL(add_factor_gradient, ELEMENTWISE_BLOCK_SIZE, 4, AddFactorGradientArgs) {
    sync_grid_dependency();
    float sum = 0.0f;
    for (uint32_t index = threadIdx.x; index < args.splits * (args.stride ? 1 : args.channels);
         index += ELEMENTWISE_BLOCK_SIZE) {
        const uint32_t channel = blockIdx.x + index / args.splits;
        sum += ptx::load_global(
            args.partials + (channel / CHANNEL_BLOCK_SIZE * args.splits + index % args.splits) * CHANNEL_BLOCK_SIZE +
            channel % CHANNEL_BLOCK_SIZE);
    }
    sum = reduce_block_sum(sum);
    if (threadIdx.x == 0)
        ptx::store_global(args.gradient + blockIdx.x, ptx::load_global(args.gradient + blockIdx.x) + sum);
}

struct DropoutArgs {
    const Chunk* input;
    Chunk* output;
    RunState* run;
    uint64_t stream;
    Extent size;
    float rate, gain;
};

// The generator of src/random.rs.
DEVICE uint64_t mix_bits(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

DEVICE uint64_t generate_bits(uint64_t key, uint64_t index) {
    return mix_bits(key + (index + 1) * 0x9e3779b97f4a7c15ull);
}

TNET_KERNEL(dropout, ELEMENTWISE_BLOCK_SIZE, 4, DropoutArgs) {
    sync_grid_dependency();
    const uint64_t key = mix_bits(generate_bits(ptx::load_global(&args.run->step_parameters.random_key), args.stream));
    OverflowDetector detector;
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
        const FloatChunk input = load_values(args.input + index);
        const FloatChunk kept = generate_elements([&](int element) {
            const float uniform = float(uint32_t(generate_bits(key, index * CHUNK_SIZE + element) >> 40)) / (1 << 24);
            return uniform < args.rate ? 0.0f : input[element] * args.gain;
        });
        ptx::store_global(args.output + index, detector.check(pack_half(kept)));
    });
    detector.report(args.run);
}

struct MaxPoolArgs {
    const Chunk* input;
    Chunk* output;
    Extent input_size, size;
};

TNET_KERNEL(max_pool, ELEMENTWISE_BLOCK_SIZE, 4, MaxPoolArgs) {
    sync_grid_dependency();
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint32_t y = chunk_index / 2 / args.size.width, x = chunk_index / 2 % args.size.width,
                       row = args.input_size.width * 2;
        const Chunk* window =
            args.input + args.input_size.get_chunk_index(image, blockIdx.y, 2 * y * row + 4 * x + chunk_index % 2);
        const auto load_pair_max = [](const Chunk* left) {
            return compute_max(ptx::load_global(left), ptx::load_global(left + 2));
        };
        ptx::store_global(args.output + args.size.get_chunk_index(image, blockIdx.y, chunk_index),
                          compute_max(load_pair_max(window), load_pair_max(window + row)));
    });
}
