"""PyTorch modules as models."""

import copy
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._cli import main
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY
from tests.models.oracles import assert_close, images, scrambled, write_config

torch = pytest.importorskip("torch")
nn = torch.nn
scripting = pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="TorchScript is gone")

NOISE, FEW = sj.Gaussian(0.25), {"num_samples": 24, "num_selection_samples": 8, "batch_size": 16}
IMAGES, POINTS = images(2, 8, 6, 3), images(2, 3)


@pytest.fixture(autouse=True)
def _one_thread():
    """PyTorch's threads spin while they wait, which is slow beside other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def convnet():
    """In training mode, as a new module is."""
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.AvgPool2d(2)
    return scrambled(nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 5))).train()


def linear():
    torch.manual_seed(0)
    return scrambled(nn.Linear(3, 4))


def channels_first(array):
    return torch.tensor(array).permute(0, 3, 1, 2).contiguous()


def certify_constant(model, head, inputs, context=None):
    """A large bias must win every vote, whichever class gets it."""
    for winner in (1, 0):
        head.bias.zero_()[winner] = 1e4
        cert = sj.certify(KEY, model, inputs, NOISE, context=context, **FEW)
        assert (cert.prediction == winner).all() and (cert.radius > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_the_votes_are_those_of_the_same_function_in_jax(sharded, mesh):
    module = linear().train()
    weight, bias = module.weight.numpy(), module.bias.numpy()
    options = {"num_samples": 200, "batch_size": 16, "mesh": mesh if sharded else None}
    ours, native = (
        sj.sample_counts(KEY, model, POINTS, sj.Gaussian(2.0), **options)
        for model in (sj.from_torch(module), lambda x: x @ weight.T + bias)
    )
    np.testing.assert_array_equal(ours, native)
    assert module.training


def test_outputs_and_gradients_match_and_the_module_is_left_as_it_was():
    module = convnet().requires_grad_()
    module[2].eval()
    twin, x = copy.deepcopy(module).eval(), channels_first(IMAGES).requires_grad_()
    twin(x).square().sum().backward()
    model = sj.from_torch(module, channels_last=True)

    assert_close(model(IMAGES), twin(x).detach())
    assert_close(sj.from_torch(module)(x.detach().numpy()), twin(x).detach())
    assert_close(jax.vmap(model)(IMAGES[:, None])[:, 0], twin(x).detach())
    with torch.inference_mode():
        gradient = jax.grad(lambda x: jnp.square(model(x)).sum())(IMAGES)
    assert_close(gradient, x.grad.permute(0, 2, 3, 1))
    assert model(IMAGES[:0]).shape == (0, 5)

    assert [layer.training for layer in module.modules()] == [True] * 3 + [False] + [True] * 4
    assert all(
        p.grad is None and p.requires_grad and p.is_contiguous() for p in module.parameters()
    )
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_an_attack_moves_against_the_weights():
    module = scrambled(nn.Linear(3, 2))
    options = {"radius": 0.5, "num_steps": 2, "num_samples": 2}
    attack = jax.jit(lambda x, y: sj.attack(KEY, sj.from_torch(module), x, y, NOISE, **options))
    direction = module.weight[1] - module.weight[0]
    assert_close(attack(POINTS, np.int32([0, 0]))[0] - POINTS[0], direction / direction.norm() / 2)


def test_new_weights_are_used_and_nothing_is_compiled(caplog):
    module = linear()

    def predictions():
        model = sj.from_torch(module, call=lambda module, x: module(2 * x))
        return sj.certify(KEY, model, POINTS, NOISE, **FEW).prediction.tolist()

    module.bias[1] = 100
    with jax.log_compiles():
        assert predictions() == [1, 1] and "Compiling" in caplog.text
        caplog.clear()
        module.bias[2] = 200
        assert predictions() == [2, 2] and "Compiling" not in caplog.text


class Unruly(nn.Module):
    """Writes to its input and its buffers, flattens with `view`, and squeezes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.last = x.sum()
        return x.add_(self.calls).view(len(x), -1).squeeze()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_module_can_change_neither_its_input_nor_its_buffers(rows):
    module, x = Unruly(), jnp.array(IMAGES[:rows])
    for _ in range(2):
        assert_close(sj.from_torch(module)(x), IMAGES[:rows].reshape(rows, -1) + 1)
    np.testing.assert_array_equal(x, IMAGES[:rows])
    assert module.calls == 0 and module.last == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_batches_get_the_type_of_the_weights(dtype):
    module = linear().to(dtype)
    assert_close(sj.from_torch(module)(POINTS), module(torch.tensor(POINTS).to(dtype)).float())


@pytest.mark.slow
def test_a_large_context_is_refused_only_for_a_module_in_float64():
    def call(module, x, day):
        return nn.functional.one_hot((day > 2e7).long(), 4) + 0 * module(x)

    days = np.array([20240101.0, 19990101.0])  # Float32 rounds both.
    cert = sj.certify(KEY, sj.from_torch(linear(), call=call), POINTS, NOISE, context=days, **FEW)
    assert cert.prediction.tolist() == [1, 0]
    with pytest.raises(ValueError, match="float32 rounds"):
        sj.certify(KEY, sj.from_torch(linear().double(), call=call), POINTS, NOISE, context=days)


def test_the_context_arrives_as_tensors():
    def call(module, x, context):
        assert context["length"].min() > 0
        return nn.functional.one_hot(context["length"], 4) * context["keep"] + 0 * module(x)

    context = {"length": np.array([3, 2]), "keep": np.ones((2, 4), bool)}
    model = sj.from_torch(linear(), call=call)
    cert = sj.certify(KEY, model, POINTS, NOISE, context=context, **FEW)
    assert cert.prediction.tolist() == [3, 2]


@pytest.mark.parametrize("late", [False, True])
def test_an_error_arrives_whole_and_the_module_is_restored(late):
    def call(module, x):
        if x.any() or not late:  # The trial's batch is all zeros.
            raise LookupError("First line.\nSecond line.")
        return module(x)

    module = convnet()
    model = sj.from_torch(module, channels_last=True, call=call)
    # In the trial it is quoted beside advice, and later it is the very exception.
    with pytest.raises(LookupError if late else TypeError, match=r"First line.\nSecond line."):
        sj.certify(KEY, model, IMAGES, NOISE, **FEW)
    assert all(layer.training for layer in module.modules())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (convnet, r"Pass `smoothjax.from_torch\(model\)`"),
        (lambda: nnx.Sequential(convnet()), "needs `from_torch`"),
        (lambda: sj.from_torch(torch.relu), "must be a `torch.nn.Module`"),
        (lambda: sj.from_torch(convnet()), "`channels_last=True`.*to have 3 channels"),
        (lambda: sj.from_torch(linear(), call=lambda m, x: (x, m(x))), "returns a tuple"),
        (lambda: sj.from_torch(nn.Flatten(0)), "a row for each row"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(TypeError, match=message):
        sj.certify(KEY, make(), IMAGES, NOISE, **FEW)


def test_an_output_of_another_shape_is_not_broadcast():
    model = sj.from_torch(linear(), call=lambda module, x: module(x[:1] if x.any() else x))
    with pytest.raises(Exception, match=r"returned shape \(1, 4\), not \(2, 4\)"):
        model(POINTS)


def test_a_backend_that_cannot_be_shared_is_named(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(TypeError, match=r"tpu backend, whose memory PyTorch .* cannot share"):
        sj.from_torch(linear())(POINTS)


def test_a_compiled_module_is_compiled_for_real_batches_only():
    sizes = []

    def backend(graph, examples):
        sizes.extend(len(x) for x in examples if x.shape[1:] == (3, 8, 6))
        return graph

    module, x = convnet(), images(5, 8, 6, 3)
    compiled = torch.compile(module, backend=backend, dynamic=False)
    outputs = [sj.from_torch(compiled, channels_last=True)(x) for _ in range(2)]
    assert sizes == [5] and module.training
    assert_close(outputs[1], module.eval()(channels_first(x)))


@scripting
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_modules_whose_mode_is_fixed_run_too():
    module, x = linear(), torch.tensor(POINTS)
    exported = torch.export.export(module, (x,)).module()
    frozen = torch.jit.freeze(torch.jit.script(module))
    for fixed in (frozen, nn.Sequential(exported, nn.Dropout())):
        assert_close(sj.from_torch(fixed)(POINTS), module(x))


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's batches are larger")
def test_the_default_batch_follows_the_activations():
    def rows(width):
        module, seen = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2)), []
        module.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0])))
        sj.sample_counts(KEY, sj.from_torch(module), POINTS, NOISE, num_samples=128)
        return max(seen)

    assert (rows(8), rows(2**15)) == (256, 16)  # 3 * 2^18 entries allow 24 wide rows.


def test_the_fingerprint_covers_every_tensor_but_not_the_mode():
    def fingerprint(module):
        model = sj.from_torch(module, channels_last=True)
        return fingerprints(trace_model(model, IMAGES, 1))["weights"]

    module = convnet()
    module.register_buffer("unsaved", torch.zeros(2, dtype=torch.bfloat16), persistent=False)
    seen = {fingerprint(module), fingerprint(copy.deepcopy(module).eval())}
    assert len(seen) == 1
    for tensor in (tensors := [*module.parameters(), *module.buffers()]):
        tensor.view(-1)[-1] += 1
        seen.add(fingerprint(module))
    assert len(seen) == 1 + len(tensors)


@pytest.mark.slow
def test_the_command_line_takes_a_module_and_notices_new_weights(tmp_path, monkeypatch, capsys):
    module = convnet()
    monkeypatch.setitem(sys.modules, "zoo", types.SimpleNamespace(make=lambda: module))
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", inputs=IMAGES, labels=[3, 3])
    command = "certify --model zoo:make --data data.npz --sigma 0.25 --num-samples 32 --out a.tsv"
    module[-1].bias[3] = 100
    for _ in range(2):
        main(command.split())
    assert sj.read_run("a.tsv").correct.all()
    module[0].weight[0, 0, 0, 0] += 1e-6  # Too little for the logits to show.
    with pytest.raises(SystemExit):
        main(command.split())
    assert "weights" in capsys.readouterr().err


def test_the_command_line_leaves_channels_first_where_they_are(tmp_path, monkeypatch):
    def make():
        module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 5 * 5, 2, bias=False))
        module[1].weight.data.zero_()[:, 25] = torch.tensor([-1.0, 1.0])  # Green, top left.
        return module

    monkeypatch.setitem(sys.modules, "zoo", types.SimpleNamespace(make=make))
    monkeypatch.chdir(tmp_path)
    x = np.full((1, 3, 5, 5), -2, np.float32)
    x[0, 1, 0, 0] = 2
    np.savez("data.npz", inputs=x, labels=[1])
    command = "certify --model zoo:make --data data.npz --sigma 0.25 --num-samples 32 --out a.tsv"
    main([*command.split(), "--as-is"])
    assert sj.read_run("a.tsv").correct.all()


def test_modules_that_compare_equal_keep_their_own_weights():
    class Equal(nn.Linear):
        __eq__, __hash__ = lambda *_: True, lambda _: 0

    second = copy.deepcopy(first := scrambled(Equal(3, 2)))
    second.bias += 1
    assert_close(sj.from_torch(second)(POINTS) - sj.from_torch(first)(POINTS), np.ones((2, 2)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wraps", [0, *(pytest.param(n, marks=scripting) for n in (1, 2))])
def test_dynamic_quantisation_is_refused(wraps):
    module = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)))
    for wrap in ["script", "freeze"][:wraps]:
        module = getattr(torch.jit, wrap)(module.eval())
    with pytest.raises(TypeError, match="one scale from the whole batch"):
        sj.certify(KEY, sj.from_torch(module), POINTS, NOISE, **FEW)


@scripting
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_the_fingerprint_covers_the_weights_of_a_frozen_module():
    def fingerprint(change):
        (module := linear()).weight[3, 2] += change
        model = sj.from_torch(torch.jit.freeze(torch.jit.script(module)))
        return fingerprints(trace_model(model, POINTS, 1))["weights"]

    assert fingerprint(0) == fingerprint(0) != fingerprint(1e-3)


def test_a_cifar_resnet():
    from benchmarks.torch_models import resnet

    module, x = scrambled(resnet(20, 10)), images(1, 32, 32, 3)
    module.pool = nn.AvgPool2d(8)
    model = sj.from_torch(module, channels_last=True)
    assert_close(model(x), module(channels_first(x)))
    certify_constant(model, module.fc, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ViT", "ResNet"])
def test_an_image_classifier_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    settings = {
        "ViT": {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "patch_size": 4},
        "ResNet": {"embedding_size": 4, "hidden_sizes": [8] * 4},  # ResNet-50, but narrow.
    }
    config = getattr(transformers, f"{name}Config")(image_size=8, **settings[name])
    module = scrambled(getattr(transformers, f"{name}ForImageClassification")(config))
    model, x = sj.from_torch(module, channels_last=True), images(1, 8, 8, 3)
    assert_close(model(x), module(channels_first(x)).logits)
    certify_constant(model, list(module.classifier.modules())[-1], x)


def test_distilbert_with_noise_on_its_embeddings():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=12, n_layers=1, hidden_dim=8)
    module = scrambled(transformers.DistilBertForSequenceClassification(config))
    x, mask = images(2, 3, 12), np.array([[1, 1, 0], [1, 1, 1]])

    def call(module, x, mask):
        return module(inputs_embeds=x, attention_mask=mask)

    model = sj.from_torch(module, call=call)
    assert_close(model(x, mask), call(module, torch.tensor(x), torch.tensor(mask)).logits)
    certify_constant(model, module.classifier, x, mask)


@pytest.mark.slow
def test_a_unet_of_diffusers_denoises_as_the_native_one_does(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 4}
    unet = scrambled(diffusers.UNet2DModel(**blocks, **sizes))
    unet.save_pretrained(tmp_path)
    write_config(tmp_path / "scheduler_config.json")
    ours, native = (
        sj.models.pretrained_denoiser(tmp_path, 0.25, predictor=predictor)
        for predictor in (sj.from_torch(unet, channels_last=True), None)
    )
    assert_close(ours(IMAGES), nnx.jit(lambda model: model(IMAGES))(native))
    classifier = convnet()
    model = nnx.Sequential(ours, sj.from_torch(classifier, channels_last=True))
    certify_constant(model, classifier[-1], IMAGES)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["bfloat16", "autocast", "float16 weights"])
def test_deep_networks_in_low_precision_are_accepted(kind):
    class Block(nn.Linear):
        def forward(self, x):
            return x + super().forward(x).tanh()

    torch.manual_seed(0)
    module, call = nn.Sequential(nn.Linear(3, 96), *(Block(96, 96) for _ in range(48))), None
    if kind == "bfloat16":
        module = module.bfloat16()
    elif kind == "autocast":
        call = torch.autocast("cpu")(lambda module, x: module(x))
    else:
        module = torch.ao.quantization.quantize_dynamic(module, dtype=torch.float16)
    model = sj.from_torch(module, call=call)
    assert sj.sample_counts(KEY, model, POINTS, NOISE, num_samples=64, batch_size=16).sum() == 128


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: nn.functional.batch_norm(x, None, None, training=True),
        lambda x: nn.functional.dropout(x),
        lambda x: x * (x[:1] != 0),
        lambda x: x * torch.linspace(1, 1.1, 16)[: len(x), None],
    ],
)
def test_habits_that_mix_rows_are_refused(habit):
    model = sj.from_torch(linear(), call=lambda module, x: module(habit(x)))
    with pytest.raises(ValueError, match="other rows of its batch"):
        sj.certify(KEY, model, POINTS, sj.Ablation(0.5), **FEW)


def test_tensors_of_any_type_serve_as_inputs_and_context():
    x = torch.tensor([[2.0, -2], [-2, 2]], dtype=torch.bfloat16, requires_grad=True)
    cert = sj.certify(KEY, lambda x, sign: x * sign, x, NOISE, context=-x.abs(), **FEW)
    assert sj.certified_accuracy(cert, torch.tensor([1, 0]), 0) == 1


def test_a_module_is_a_stage_of_a_cascade():
    module = linear()
    weight, bias = (x.detach().numpy() for x in module.parameters())

    def votes(last):
        cascade = sj.Cascade([lambda x: x @ weight[::-1].T, last], [0.2])
        return sj.sample_counts(KEY, cascade, POINTS, sj.Gaussian(2.0), num_samples=300)

    np.testing.assert_array_equal(
        found := votes(sj.from_torch(module)), votes(lambda x: x @ weight.T + bias)
    )
    assert (found != votes(lambda x: x @ weight[::-1].T)).any()


def test_the_module_runs_on_the_callers_thread():
    """Each other thread would start its own OpenMP workers, which slows PyTorch for good."""
    threads = set()

    def call(module, x):
        threads.add(threading.current_thread())
        return module(x.flatten(1)[:, :3])

    # XLA draws this much noise in parallel, and would go on in whichever thread ends last.
    model, x = sj.from_torch(linear(), call=call), np.zeros((1, 2**14), np.float32)
    sj.certify(KEY, model, x, NOISE, num_samples=200, batch_size=32)
    assert threads == {threading.current_thread()}


def test_ctrl_c_in_the_module_ends_the_call_and_gives_the_module_back():
    module, batches = convnet(), []

    def call(module, x):
        batches.append(len(x))
        if batches.count(16) == 3 and len(x) == 16:
            raise KeyboardInterrupt
        return module(x)

    model = sj.from_torch(module, channels_last=True, call=call)
    with pytest.raises(KeyboardInterrupt):
        sj.certify(KEY, model, IMAGES, NOISE, num_samples=10**9, batch_size=16)
    assert all(layer.training for layer in module.modules())
    assert sj.certify(KEY, model, IMAGES, NOISE, **FEW).num_samples.tolist() == [24, 24]
