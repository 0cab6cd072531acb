"""CUDA tensors and NCCL on a real GPU: `pytest python/tests/test_torch_gpu.py`. Without one, every test is skipped."""

import pytest

torch = pytest.importorskip("torch")

from tnet_engine.torch import StackTNet, Variant  # noqa: E402
from torch_support import (  # noqa: E402
    NO_BATCH_NORM,
    TINY_MODEL_OPTIONS,
    assert_close,
    assert_step_matches,
    compute_loss,
    create_images,
    create_models,
    get_gradients,
    get_half_precision_tolerances,
    read_log,
    run_train,
    write_pairs,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE, _ = get_half_precision_tolerances(is_training=True)
ONE_LEVEL = Variant(levels=1, trunk_pairs=1)
# About 0.1 s, which is far longer than the engine needs to start a copy.
DELAY_CYCLES = 200_000_000


@pytest.mark.parametrize(("is_training", "loss_factor"), [(True, 1.0), (True, 1e-12), (False, 1e12)])
def test_outputs_gradients_and_statistics_match_plain_model(is_training, loss_factor):
    model, plain = create_models(ONE_LEVEL)
    tolerances = get_half_precision_tolerances(is_training)
    assert_step_matches(model.cuda().train(is_training), plain.train(is_training), tolerances, "cuda", loss_factor)


def test_built_in_model_matches_cpu():
    model, hazy = StackTNet.from_weights(), create_images((2, 3, 96, 128))
    with torch.no_grad():
        expected = model(hazy)
        assert_close(model.cuda()(hazy.cuda()), expected, OUTPUT_TOLERANCE)


@pytest.mark.parametrize("use_side_stream", [False, True])
def test_engine_waits_for_current_stream(use_side_stream):
    model, images = create_models()[0].cuda().eval(), create_images().cuda()
    expected_outputs = model(images)
    expected_gradients = torch.autograd.grad(expected_outputs[-1].square().sum(), list(model.parameters()))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if use_side_stream else torch.cuda.default_stream()):
        # Replaces the stale copies of the input in the allocator's free blocks.
        model(1 - images)
        hazy = torch.zeros_like(images)
        torch.cuda._sleep(DELAY_CYCLES)
        outputs = model(hazy.copy_(images))
        torch.cuda._sleep(DELAY_CYCLES)
        gradients = torch.autograd.grad(outputs[-1].square().sum(), list(model.parameters()))
        assert all(map(torch.equal, outputs, expected_outputs))
        assert all(map(torch.equal, gradients, expected_gradients))


def test_several_forward_passes_match_plain_model():
    model, plain = create_models(ONE_LEVEL)
    for network, convert in [(model.cuda(), torch.Tensor.cuda), (plain, torch.Tensor.double)]:
        sum(compute_loss(network(convert(create_images(seed=seed)))) for seed in range(3)).backward()
    assert_close(get_gradients(model), get_gradients(plain), GRADIENT_TOLERANCE)


def test_overflow_gives_nan_outputs():
    assert create_models()[0].cuda()(1e6 * create_images().cuda())[-1].isnan().all()


def test_training_with_autocast_gradient_scaler_and_nccl_reduces_loss(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(StackTNet(stages=2, dropout=0.1).cuda(), device_ids=[0])
    optimiser, scaler = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), torch.amp.GradScaler()
    clear, losses = create_images((4, 3, 64, 64)).cuda(), []
    for _ in range(60):
        optimiser.zero_grad()
        with torch.autocast("cuda"):
            loss = sum(torch.nn.functional.l1_loss(output, clear) for output in model(clear / 2 + 0.4))
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    torch.distributed.destroy_process_group()
    assert losses[-1] < 0.7 * losses[0], losses


@pytest.mark.parametrize("world_size", [1, 2])
def test_nccl_ranks_follow_single_process(world_size, tmp_path):
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    options = ["--data", write_pairs(tmp_path / "pairs"), *TINY_MODEL_OPTIONS, *NO_BATCH_NORM, "--batch", 4]
    options += ["--recipe", "paper", "--perceptual", 0, "--steps", 12, "--device", "cuda"]
    run_train([*options, "--out", tmp_path / "single"])
    run_train([*options, "--out", tmp_path / "parallel"], world_size, NCCL_SOCKET_IFNAME="lo")
    tolerance = 0 if world_size == 1 else 1e-2
    assert read_log(tmp_path / "parallel") == pytest.approx(read_log(tmp_path / "single"), rel=tolerance, abs=0)
