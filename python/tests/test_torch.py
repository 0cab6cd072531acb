"""`tnet_engine.torch.StackTNet` on the CPU, compared with the plain PyTorch model in float64."""

import copy
import json
import math
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

import tnet_engine  # noqa: E402
from tnet_engine.torch import StackTNet, Variant, reference  # noqa: E402
from torch_support import (  # noqa: E402
    SMALL,
    assert_close,
    assert_step_matches,
    compute_loss,
    create_images,
    create_models,
    get_gradients,
    get_statistics,
)

# The fp32 limits of `doctor`. Rounding can flip a ReLU, so gradients have the larger one.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 2e-5, 2e-3
TOLERANCES = (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE, GRADIENT_TOLERANCE)
VARIANTS = {
    "default": Variant(),
    "paper form": Variant(2, 2, form="paper"),
    "no skip, dense bottleneck": Variant(1, 1, "none", "rdb"),
    "convolutional skip": Variant(2, 1, "conv"),
    "dense skip": Variant(2, 1, "rdb"),
}


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_outputs_gradients_and_statistics_match_plain_model(variant, is_training):
    model, plain = create_models(variant, stages=3)
    assert_step_matches(model.train(is_training), plain.train(is_training), TOLERANCES)
    floor = 1e-4 * torch.nn.utils.get_total_norm(get_gradients(plain))
    for name, expected in plain.named_parameters():
        error = (model.get_parameter(name).grad - expected.grad).norm() / max(expected.grad.norm(), floor)
        assert error < 2e-2, name


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides_match_plain_model(seed):
    model, plain = create_models()
    count, height, width = torch.randint(1, 24, (3,), generator=torch.Generator().manual_seed(seed)).tolist()
    images = create_images((count % 3 + 1, 3, 2 * height, width), seed)
    hazy = [images, images[:, :, ::2], images.mT, images.contiguous(memory_format=torch.channels_last)][seed % 4]
    outputs, expected = model.eval()(hazy), plain.eval()(hazy.double())
    assert_close(outputs, expected, OUTPUT_TOLERANCE)
    for results in (outputs, expected):
        results[-1].sum().backward()
    assert_close(get_gradients(model), get_gradients(plain), GRADIENT_TOLERANCE)


def test_optimiser_steps_follow_plain_model():
    losses = []
    for network in create_models():
        optimiser = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
        losses.append([])
        for step in range(6):
            optimiser.zero_grad()
            loss = compute_loss(network(create_images(seed=step).to(network.conv_in.weight.dtype)))
            loss.backward()
            optimiser.step()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0][-1] < 0.7 * losses[0][0]


def test_several_forward_passes_and_accumulation_match_plain_model():
    model, plain = create_models()
    for network, dtype in [(model, torch.float32), (plain, torch.float64)]:
        for step in range(2):
            first, second = (network(create_images(seed=step + offset).to(dtype)) for offset in (0, 10))
            with torch.no_grad():
                network(create_images((1, 3, 7, 9)).to(dtype))
            (compute_loss(first) + 2 * compute_loss(second) + compute_loss(network(first[-1]))).backward()
    assert_close(get_gradients(model), get_gradients(plain), GRADIENT_TOLERANCE)
    assert_close(get_statistics(model), get_statistics(plain), OUTPUT_TOLERANCE)


def test_backward_uses_parameters_and_input_of_its_forward_pass():
    model, _ = create_models()
    expected = torch.autograd.grad(compute_loss(model(create_images())), list(model.parameters()))
    hazy = create_images().contiguous(memory_format=torch.channels_last)
    loss = compute_loss(model(hazy))
    model.rdb_in.conv_1x1.weight.data.mul_(3)
    model(hazy.zero_())
    assert all(map(torch.equal, torch.autograd.grad(loss, list(model.parameters())), expected))


def test_modification_through_data_attribute_changes_output():
    model, plain = create_models()
    model.eval()(create_images())
    for network in (model, plain):
        network.conv_in.weight.data.mul_(2)
        get_statistics(network)[0].data.add_(0.5)
    assert_close(model(create_images()), plain.eval()(create_images().double()), OUTPUT_TOLERANCE)


def test_retained_graph_repeats_gradients_and_updates_statistics_once():
    model, _ = create_models()
    model.dropout = 0.5
    loss = compute_loss(model(create_images()))
    statistics = copy.deepcopy(get_statistics(model))
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(loss, list(model.parameters())), first))
    assert all(map(torch.equal, get_statistics(model), statistics))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_dropout_follows_manual_seed_and_is_disabled_in_evaluation():
    model, plain = create_models()
    model.dropout = 0.5
    assert_close(model.eval()(create_images()), plain.eval()(create_images().double()), OUTPUT_TOLERANCE)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(model.train()(create_images())[-1])
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_have_no_graph_when_gradients_are_disabled(mode):
    model, plain = create_models()
    with mode():
        outputs = model(create_images().requires_grad_(mode is torch.no_grad))
    assert_close(outputs, plain(create_images().double()), OUTPUT_TOLERANCE)
    assert_close(get_statistics(model), get_statistics(plain), OUTPUT_TOLERANCE)
    assert not any(output.requires_grad for output in outputs)


def test_frozen_parameters_get_no_gradient():
    model, plain = create_models()
    inputs = [create_images().requires_grad_(), create_images().double().requires_grad_()]
    for network, hazy in zip((model, plain), inputs, strict=True):
        compute_loss(network.requires_grad_(False).eval()(hazy)).backward()
    assert_close([inputs[0].grad], [inputs[1].grad], GRADIENT_TOLERANCE)
    assert all(gradient is None for gradient in get_gradients(model))


def test_outputs_have_dtype_and_memory_format_of_input():
    model, _ = create_models()
    assert all(output.is_contiguous() for output in model(create_images()))
    hazy = create_images().to(torch.bfloat16, memory_format=torch.channels_last)
    output = model.to(torch.float64, memory_format=torch.channels_last)(hazy)[-1]
    assert (output.dtype, output.stride()) == (hazy.dtype, hazy.stride())
    output.clamp_(0, 1).sum().backward()
    assert model.conv_in.weight.grad.dtype == torch.float64


@pytest.mark.parametrize("wrapper", ["autocast", "checkpoint", "compile", "distributed"])
def test_wrapped_module_has_same_gradients(wrapper, monkeypatch):
    model, _ = create_models()
    compute_loss(model(create_images())).backward()
    expected = get_gradients(model)
    if wrapper == "distributed":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    run_model = {
        "autocast": lambda: torch.autocast("cpu")(model.forward),
        "checkpoint": lambda: lambda hazy: torch.utils.checkpoint.checkpoint(model, hazy, use_reentrant=False),
        "compile": lambda: torch.compile(model, backend="eager"),
        "distributed": lambda: torch.nn.parallel.DistributedDataParallel(model),
    }[wrapper]()
    for _ in range(2):
        model.zero_grad()
        compute_loss(run_model(create_images())).backward()
        assert all(map(torch.equal, get_gradients(model), expected))
    if wrapper == "distributed":
        torch.distributed.destroy_process_group()


def test_concurrent_threads_get_their_own_gradients():
    model, _ = create_models()

    def compute_gradient(seed):
        return torch.autograd.grad(compute_loss(model(create_images(seed=seed))), model.conv_in.weight)[0]

    model.eval()
    with ThreadPoolExecutor(4) as executor:
        assert all(map(torch.equal, executor.map(compute_gradient, range(8)), map(compute_gradient, range(8))))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_used_module_is_independent(duplicate):
    model, plain = create_models()
    expected = model.eval()(create_images())
    copied = duplicate(model)
    model.conv_in.weight.data.zero_()
    assert all(map(torch.equal, copied(create_images()), expected))
    copied.load_state_dict(plain.state_dict())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_can_run_used_module():
    model, _ = create_models()
    expected = [output.detach() for output in model.eval()(create_images())]

    def check_outputs():
        # PyTorch's own thread pool does not survive a fork, so `DataLoader` also does this.
        torch.set_num_threads(1)
        assert_close(model(create_images()), expected, OUTPUT_TOLERANCE)

    child = multiprocessing.get_context("fork").Process(target=check_outputs, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_saved_weights_have_state_dict_keys_and_settings(tmp_path):
    model, _ = create_models()
    model.working_size, model.normalise_exposure, path = 48, True, tmp_path / "model.safetensors"
    model.save_weights(path)
    contents = path.read_bytes()
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    shapes = {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}
    assert shapes == {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    torch.save(model.state_dict(), tmp_path / "model.pth")
    loaded = StackTNet.from_weights(path)
    assert (loaded.variant, loaded.stages, loaded.working_size, loaded.training) == (SMALL, 2, 48, False)
    assert loaded.normalise_exposure
    for copied in (loaded, StackTNet.from_weights(tmp_path / "model.pth", stages=2)):
        assert all(map(torch.equal, copied(create_images()), model.eval()(create_images())))
    subprocess.run([sys.executable, "-m", "tnet_engine", "info", path], check=True, capture_output=True)


def test_built_in_model_matches_plain_model():
    model = StackTNet.from_weights()
    plain = reference.StackTNet(model.variant, model.stages)
    plain.load_state_dict(model.state_dict())
    assert_close(model(create_images()), plain.double().eval()(create_images().double()), OUTPUT_TOLERANCE)


def test_nan_input_gives_nan_output_and_leaves_statistics_finite():
    model, _ = create_models()
    hazy = create_images()
    hazy[0, 0, 0, 0] = math.nan
    assert model(hazy)[-1][0].isnan().any()
    assert all(statistic.isfinite().all() for statistic in get_statistics(model))


BAD_CALLS = {
    "shape \\[3, 8, 8\\]": lambda model: model(torch.rand(3, 8, 8)),
    "shape \\[1, 8, 8, 3\\]": lambda model: model(torch.rand(1, 8, 8, 3)),
    "not torch.uint8": lambda model: model(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)),
    "not ndarray": lambda model: model(create_images().numpy()),
    "0 x 8x8 pixels": lambda model: model(torch.rand(0, 3, 8, 8)),
    "the input is on meta": lambda model: model(create_images().to("meta")),
    "not on meta": lambda model: model.to("meta")(create_images().to("meta")),
    "create_graph": lambda model: torch.autograd.grad(
        model(create_images())[-1].sum(), model.conv_in.bias, create_graph=True
    ),
    "the variant needs": lambda model: (
        setattr(model.conv_in, "bias", torch.nn.Parameter(torch.zeros(1))),
        model(create_images()),
    ),
    "levels": lambda _: StackTNet(Variant(levels=9)),
    "unknown variant `dense`": lambda _: StackTNet(Variant(skip="dense")),
    "invalid initialisation": lambda _: StackTNet(SMALL, initialisation="normal"),
    "stages": lambda _: StackTNet(SMALL, stages=0)(create_images()),
    "dropout": lambda _: StackTNet(SMALL, dropout=1.0)(create_images()),
    "absent.safetensors": lambda _: StackTNet.from_weights("absent.safetensors"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_invalid_call_raises_error_that_names_cause(message):
    with pytest.raises(tnet_engine.Error, match=message):
        BAD_CALLS[message](StackTNet(SMALL))


def test_package_imports_torch_only_on_request():
    subprocess.run(
        [sys.executable, "-c", "import sys, tnet_engine.__main__; assert 'torch' not in sys.modules"], check=True
    )
