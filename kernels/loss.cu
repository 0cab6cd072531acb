// Any combination of a loss term, its gradient, and the gradient of 2x2 max pooling. VGG's features need all three, and
// this reads them once. Memory-bound.
#include "common.cuh"

enum LossFunction : uint32_t { L1, SMOOTH_L1, SQUARED };

struct LossArgs {
    const Chunk *input, *target, *pooled_gradient;
    Epilogue epilogue;
    const float* image_errors;  // From `image_errors`, or null. With L1 they give the log-L1 loss.
    float* partials;            // Each thread block's partial loss.
    RunState* run;
    Extent size;
    uint32_t loss_function;
    float weight;  // Per element.
};

DEVICE float compute_loss(uint32_t loss_function, float difference) {
    const float distance = fabsf(difference);
    if (loss_function == SMOOTH_L1) return distance < 1.0f ? 0.5f * distance * distance : distance - 0.5f;
    return loss_function == L1 ? distance : distance * distance;
}

DEVICE float compute_loss_derivative(uint32_t loss_function, float difference) {
    if (loss_function == SMOOTH_L1) return fminf(fmaxf(difference, -1.0f), 1.0f);
    return loss_function == L1 ? float(difference > 0.0f) - float(difference < 0.0f) : 2.0f * difference;
}

struct ImageErrorsArgs {
    const Chunk *input, *target;
    float* errors;
    uint32_t image_chunk_count;
    float scale;
};

// A thread block writes `scale` times the sum of one image's absolute differences.
TNET_KERNEL(image_errors, ELEMENTWISE_BLOCK_SIZE, 4, ImageErrorsArgs) {
    sync_grid_dependency();
    const uint64_t start = uint64_t(blockIdx.x) * args.image_chunk_count;
    float sum = 0.0f;
    for (uint32_t index = threadIdx.x; index < args.image_chunk_count; index += ELEMENTWISE_BLOCK_SIZE) {
        const FloatChunk input = load_values(args.input + start + index);
        const FloatChunk target = load_values(args.target + start + index);
#pragma unroll
        for (int element = 0; element < CHUNK_SIZE; ++element) sum += fabsf(input[element] - target[element]);
    }
    sum = reduce_block_sum(sum);
    if (threadIdx.x == 0) ptx::store_global(args.errors + blockIdx.x, sum * args.scale);
}

// A thread processes eight channels of one 2x2 window.
TNET_KERNEL(loss_and_unpool, ELEMENTWISE_BLOCK_SIZE, 2, LossArgs) {
    sync_grid_dependency();
    const Extent& size = args.size;
    const Extent windows = {size.images, size.channels, (size.height + 1) / 2, (size.width + 1) / 2};
    const Extent pooled = {size.images, size.channels, size.height / 2, size.width / 2};
    const float scale = args.weight * ptx::load_global(&args.run->step_parameters.loss_scale);
    float sum = 0.0f;
    OverflowDetector detector;
    windows.for_each_vector([&](uint32_t image, uint32_t chunk_index) {
        const uint32_t y = chunk_index / 2 / windows.width, x = chunk_index / 2 % windows.width, half = chunk_index % 2;
        const auto is_inside = [&](int corner) {
            return 2 * y + corner / 2 < size.height && 2 * x + corner % 2 < size.width;
        };
        const auto get_index = [&](int corner) {
            return size.get_chunk_index(image, blockIdx.y,
                                        ((2 * y + corner / 2) * size.width + 2 * x + corner % 2) * 2 + half);
        };
        const float image_error = args.image_errors ? ptx::load_global(args.image_errors + image) : 0.0f;
        const float loss_factor = image_error > 0.0f ? log1pf(image_error) / image_error : 1.0f;
        const float gradient_factor = scale / (1.0f + image_error);
        Chunk inputs[4], targets[4];
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
            inputs[corner] = is_inside(corner) ? ptx::load_global(args.input + get_index(corner)) : make_zero_chunk();
            targets[corner] =
                is_inside(corner) && args.target ? ptx::load_global(args.target + get_index(corner)) : inputs[corner];
        }
        // Each channel's pooled gradient goes to the first maximum in the window.
        FloatChunk remaining_gradient = {};
        if (args.pooled_gradient && is_inside(3)) {
            remaining_gradient = load_values(
                args.pooled_gradient + pooled.get_chunk_index(image, blockIdx.y, (y * pooled.width + x) * 2 + half));
        }
        const FloatChunk window_max =
            unpack_chunk(compute_max(compute_max(inputs[0], inputs[1]), compute_max(inputs[2], inputs[3])));
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
            if (!is_inside(corner)) continue;
            const FloatChunk input = unpack_chunk(inputs[corner]), target = unpack_chunk(targets[corner]);
            const FloatChunk gradient = generate_elements([&](int element) {
                const float difference = input[element] - target[element];
                const float routed_gradient =
                    input[element] == window_max[element] ? remaining_gradient[element] : 0.0f;
                remaining_gradient[element] -= routed_gradient;
                sum += loss_factor * compute_loss(args.loss_function, difference);
                return gradient_factor * compute_loss_derivative(args.loss_function, difference) + routed_gradient;
            });
            if (args.epilogue.output)
                args.epilogue.store(get_index(corner), gradient, args.input, inputs[corner], detector);
        }
    });
    detector.report(args.run);
    if (!args.partials) return;
    sum = reduce_block_sum(sum);
    if (threadIdx.x == 0) ptx::store_global(args.partials + blockIdx.y * gridDim.x + blockIdx.x, sum);
}

struct ReportSumArgs {
    const float* partials;
    float* total;
    RunState* run;
    uint32_t count, applies_sqrt;
    float weight, padding;
};

// One block. Reduces the partial sums of a loss term or, with `applies_sqrt`, of the gradient's L2 norm.
TNET_KERNEL(report_sum, ELEMENTWISE_BLOCK_SIZE, 4, ReportSumArgs) {
    sync_grid_dependency();
    float sum = 0.0f;
    for (uint32_t index = threadIdx.x; index < args.count; index += ELEMENTWISE_BLOCK_SIZE)
        sum += ptx::load_global(args.partials + index);
    sum = reduce_block_sum(sum) * args.weight;
    if (threadIdx.x != 0) return;
    ptx::store_global(args.total, args.applies_sqrt ? sqrtf(sum) : sum);
    if (!(fabsf(sum) < INFINITY)) ptx::atomic_or(&args.run->not_finite, 1);
}
