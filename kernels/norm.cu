// Batch norm with ReLU, and its gradients. In each pass one kernel computes partial sums over the batch, and a second
// reduces them in order and applies them. Statistics are fp32. Bound by launch latency, since these tensors are the
// smallest.
#include "common.cuh"

constexpr float MOMENTUM = 0.1f;

struct NormArgs {
    const Chunk *input, *gradient;  // A non-null `gradient` selects the backward pass.
    Chunk* output;
    const float *gain, *bias;
    float *mean, *variance;  // The batch statistics or the running statistics.
    float* partials[2];      // Null in a forward pass on the running statistics.
    float *gain_gradient, *bias_gradient;
    RunState* run;
    Extent size;
    uint64_t uses_batch_statistics;
};

namespace {

DEVICE FloatChunk load_thread_channels(const NormArgs& args, const float* values) {
    return load_channel_values(values, get_first_channel(), args.size.channels);
}

// Sums are shifted by one value of the batch, to avoid catastrophic cancellation in the variance.
DEVICE FloatChunk load_shift(const NormArgs& args) {
    return load_values(args.input + args.size.get_chunk_index(0, blockIdx.y, threadIdx.x % 2));
}

DEVICE FloatChunk compute_inverse_std(const FloatChunk& variance) {
    return generate_elements([&](int element) { return rsqrtf(variance[element] + NORM_EPSILON); });
}

// Every warp redundantly reduces all thread blocks' partial sums.
DEVICE FloatChunk reduce_partials(const float* partials) {
    FloatChunk sums = {};
    for (uint32_t split = threadIdx.x % 32 / 2; split < gridDim.x; split += 16) {
        const auto* source =
            reinterpret_cast<const float4*>(partials + (blockIdx.y * gridDim.x + split) * CHANNEL_BLOCK_SIZE) +
            threadIdx.x % 2 * 2;
        const FloatChunk partial = concatenate(ptx::load_global(source), ptx::load_global(source + 1));
        sums = generate_elements([&](int element) { return sums[element] + partial[element]; });
    }
    return generate_elements([&](int element) { return reduce_warp_sum<2>(sums[element]); });
}

// Calls `store(element, channel)` once in the grid for each channel.
template <class Store>
DEVICE void for_each_channel_once(const NormArgs& args, Store store) {
    if (blockIdx.x != 0 || threadIdx.x >= 2) return;
#pragma unroll
    for (int element = 0; element < CHUNK_SIZE; ++element) {
        if (get_first_channel() + element < args.size.channels) store(element, get_first_channel() + element);
    }
}

}  // namespace

// With d = input - shift, sums w and w * d. In the forward pass w is d, and in the backward pass the gradient.
TNET_KERNEL(norm_sums, ELEMENTWISE_BLOCK_SIZE, 2, NormArgs) {
    sync_grid_dependency();
    const FloatChunk shift = args.gradient ? load_thread_channels(args, args.mean) : load_shift(args);
    FloatChunk sums = {}, products = {};
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
        const FloatChunk input = load_values(args.input + index);
        const FloatChunk centred = generate_elements([&](int element) { return input[element] - shift[element]; });
        const FloatChunk weight = args.gradient ? load_values(args.gradient + index) : centred;
        sums = generate_elements([&](int element) { return sums[element] + weight[element]; });
        products =
            generate_elements([&](int element) { return products[element] + weight[element] * centred[element]; });
    });
    store_channel_sums(args.partials[0], sums);
    store_channel_sums(args.partials[1], products);
}

TNET_KERNEL(norm_forward, ELEMENTWISE_BLOCK_SIZE, 2, NormArgs) {
    sync_grid_dependency();
    FloatChunk mean, variance;
    if (args.partials[0]) {
        const FloatChunk shift = load_shift(args), sums = reduce_partials(args.partials[0]),
                         squares = reduce_partials(args.partials[1]);
        const float inverse_count = 1.0f / (args.size.images * args.size.get_area());
        mean = generate_elements([&](int element) { return shift[element] + sums[element] * inverse_count; });
        variance = generate_elements([&](int element) {
            return fmaxf((squares[element] - sums[element] * inverse_count * sums[element]) * inverse_count, 0.0f);
        });
        for_each_channel_once(args, [&](int element, uint32_t channel) {
            ptx::store_global(args.mean + channel, mean[element]);
            ptx::store_global(args.variance + channel, variance[element]);
        });
    } else {
        mean = load_thread_channels(args, args.mean), variance = load_thread_channels(args, args.variance);
    }
    const FloatChunk gain = load_thread_channels(args, args.gain), bias = load_thread_channels(args, args.bias),
                     inverse_std = compute_inverse_std(variance);
    OverflowDetector detector;
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
        const FloatChunk input = load_values(args.input + index);
        const FloatChunk result = generate_elements([&](int element) {
            return (input[element] - mean[element]) * (inverse_std[element] * gain[element]) + bias[element];
        });
        ptx::store_global(args.output + index, detector.check(compute_max(pack_half(result), make_zero_chunk())));
    });
    detector.report(args.run);
}

TNET_KERNEL(norm_backward, ELEMENTWISE_BLOCK_SIZE, 2, NormArgs) {
    sync_grid_dependency();
    const FloatChunk mean = load_thread_channels(args, args.mean), gain = load_thread_channels(args, args.gain);
    const FloatChunk inverse_std = compute_inverse_std(load_thread_channels(args, args.variance));
    const FloatChunk sums = reduce_partials(args.partials[0]), products = reduce_partials(args.partials[1]);
    for_each_channel_once(args, [&](int element, uint32_t channel) {
        float *gain_gradient = args.gain_gradient + channel, *bias_gradient = args.bias_gradient + channel;
        ptx::store_global(gain_gradient, ptx::load_global(gain_gradient) + products[element] * inverse_std[element]);
        ptx::store_global(bias_gradient, ptx::load_global(bias_gradient) + sums[element]);
    });
    // Running statistics do not depend on the input.
    const float inverse_count = args.uses_batch_statistics ? 1.0f / (args.size.images * args.size.get_area()) : 0.0f;
    OverflowDetector detector;
    args.size.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint64_t index = args.size.get_chunk_index(image, blockIdx.y, chunk_index);
        const FloatChunk input = load_values(args.input + index), gradient = load_values(args.gradient + index);
        const FloatChunk result = generate_elements([&](int element) {
            const float variance_term =
                (input[element] - mean[element]) * inverse_std[element] * inverse_std[element] * products[element];
            return gain[element] * inverse_std[element] *
                   (gradient[element] - (sums[element] + variance_term) * inverse_count);
        });
        ptx::store_global(args.output + index, detector.check(pack_half(result)));
    });
    detector.report(args.run);
}

struct UpdateRunningArgs {
    const float* statistics;
    float *mean, *variance;
    const RunState* run;
    uint32_t channels;
    float bessel_correction;
};

TNET_KERNEL(update_running, ELEMENTWISE_BLOCK_SIZE, 4, UpdateRunningArgs) {
    sync_grid_dependency();
    const uint32_t channel = blockIdx.x * ELEMENTWISE_BLOCK_SIZE + threadIdx.x;
    if (channel >= args.channels || ptx::load_global(&args.run->not_finite)) return;
    const auto update_average = [](float* running, float batch_value) {
        ptx::store_global(running, (1.0f - MOMENTUM) * ptx::load_global(running) + MOMENTUM * batch_value);
    };
    update_average(args.mean + channel, ptx::load_global(args.statistics + channel));
    update_average(args.variance + channel,
                   ptx::load_global(args.statistics + args.channels + channel) * args.bessel_correction);
}
