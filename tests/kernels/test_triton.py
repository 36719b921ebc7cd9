"""Each Triton kernel against plain PyTorch in float64: values and gradients."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from triton import OutOfResources

from flexbert import FlexBertForMaskedLM
from flexbert.kernels import cross_entropy, reference
from flexbert.kernels.attention import AfterRope, AttentionOptions, alibi_slopes
from flexbert.kernels.operations import OPERATIONS, gpu_generation, linear_with
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import QKV, rope_table
from flexbert.kernels.trials import Trial, dropout_error
from flexbert.kernels.triton import attention, glu, launch, norm, rope
from flexbert.kernels.triton.cross_entropy import CrossEntropyChunk
from flexbert.kernels.triton.launch import Tile
from tests import simulated_gpu
from tests.support.models import DEVICE, by_definition, gradients, padded_batch, small_config

# Without a GPU, these tests run in Triton's interpreter, which has no bf16. The simulated GPU's interpreter has.
pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []

ON_A_REAL_GPU = DEVICE.type == "cuda" and not simulated_gpu.is_active()
LIMITS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
HALVES = [torch.float16] * (ON_A_REAL_GPU or DEVICE.type == "cpu") + [torch.bfloat16] * (DEVICE.type == "cuda")
# Our matmuls are offered for fp32 only in the interpreter, where they do not round to TF32.
MATMUL_TYPES = HALVES if DEVICE.type == "cuda" else [torch.float32, *HALVES]

tma_or_not = st.booleans() if launch.HAS_DESCRIPTORS and gpu_generation(DEVICE) not in (7, 8) else st.just(False)
# One token, each side of a tile's edge, and longer than the window.
documents = st.lists(st.sampled_from([1, 1, 2, 31, 63, 64, 65, 129, 150]), min_size=1, max_size=3)
few = settings(max_examples=12)


@pytest.fixture(autouse=True, scope="module")
def real_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMULATED_GPU_KERNELS", "interpreter")
        yield


@pytest.fixture(params=[torch.float32, *HALVES], ids=str)
def dtype(request):
    return request.param


def random(*shape, dtype, scale=1.0):
    return (scale * torch.randn(shape)).to(DEVICE, dtype)


def parameters(inputs, outputs, bias, dtype):
    return [random(outputs, inputs, dtype=dtype, scale=inputs**-0.5), random(outputs, dtype=dtype) if bias else None]


def qkv_trial(lengths, heads, size, dim, interleaved, bias, parallel, dtype, call):
    """A parallel block hands over a slice of a wider matmul, in place of a `Linear`."""
    torch.manual_seed(0)
    packing, width = Packing.of_lengths(lengths).to(DEVICE), heads * size
    table = rope_table(dim, 100.0, max(lengths), DEVICE) if dim else None

    def run(implementation, x, weight, bias):
        projection = linear_with(weight, bias)
        if parallel:
            x, projection = F.pad(projection(x), (0, 5))[:, :-5], torch.nn.Identity()
        return call(implementation, QKV(x, projection, heads, table, packing.position_ids, interleaved), packing)

    return Trial([random(sum(lengths), width, dtype=dtype), *parameters(width, 3 * width, bias, dtype)], run)


@settings(max_examples=25)
@given(
    lengths=documents,
    size=st.sampled_from([16, 32, 64, 128]),
    window=st.sampled_from([None, 1, 40, 64]),
    causal=st.booleans(),
    positions=st.sampled_from(["rope", "rope", "half", "interleaved", "alibi", "parallel", "their rope"]),
    tma=tma_or_not,
    dtype=st.sampled_from([torch.float32, *HALVES]),
    qk_norm_eps=st.sampled_from([None, 0.1]),
)
@example([1, 330, 0, 64], 32, 256, False, "rope", False, HALVES[-1], None)  # with whole tiles that skip the mask
@example([200, 1, 130], 64, None, True, "rope", False, HALVES[-1], 1e-5)
def test_attention(lengths, size, window, causal, positions, tma, dtype, qk_norm_eps):
    tiles = [Tile(64, 32, 4, 2, tma), Tile(32, 64, 4, 1, tma), Tile(64, 32, 4, 2, tma)]
    slopes = alibi_slopes(2).to(DEVICE) if positions == "alibi" else None
    options = AttentionOptions(window, causal, slopes, qk_norm_eps=qk_norm_eps)

    def call(attend, qkv, packing):
        ours = qkv.x.dtype != torch.float64 and positions != "their rope"
        return [attend(qkv, rope.Rope() if ours else reference.rope, packing, options)]

    dim = {"alibi": 0, "half": size // 2}.get(positions, size)
    trial = qkv_trial(lengths, 2, size, dim, positions == "interleaved", causal, positions == "parallel", dtype, call)
    try:
        assert trial.error(attention.Attention(*tiles), AfterRope(by_definition)) < LIMITS[dtype]
    except OutOfResources:  # these tiles are not the ones that this GPU is offered
        reject()


@few
@given(
    documents,
    st.sampled_from([(3, 24, 10), (2, 64, 64), (1, 2, 2)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(MATMUL_TYPES),
)
def test_rope_as_a_pass(lengths, shape, interleaved, parallel, dtype):
    trial = qkv_trial(lengths, *shape, interleaved, True, parallel, dtype, lambda rope, qkv, packing: rope(qkv))
    assert trial.error(rope.Rope(), reference.rope) < LIMITS[dtype]


@few
@given(
    documents, st.sampled_from([(2, 16), (3, 32), (1, 64)]), st.booleans(), tma_or_not, st.sampled_from(MATMUL_TYPES)
)
def test_rope_in_the_matmul(lengths, shape, bias, tma, dtype):
    heads, size = shape
    trial = qkv_trial(lengths, heads, size, size, False, bias, False, dtype, lambda rope, qkv, packing: rope(qkv))
    assert trial.error(rope.Rope(Tile(64, 64, 4, 2, tma)), reference.rope) < LIMITS[dtype]


@settings(max_examples=25)
@given(
    tokens=st.sampled_from([0, 1, 63, 64, 65, 150]),
    shape=st.sampled_from([(16, 16), (80, 144), (64, 64)]),
    activation=st.sampled_from(["gelu", "silu"]),
    fused=st.sampled_from([*product([True, False], repeat=2), None]),
    bias=st.booleans(),
    tma=tma_or_not,
    dtype=st.sampled_from(MATMUL_TYPES),
)
@example(5, (7, 131), "gelu", (False, False), True, False, HALVES[-1])
def test_glu(tokens, shape, activation, fused, bias, tma, dtype):
    torch.manual_seed(0)
    (width, inner), tile = shape, Tile(64, 64, 4, 2, tma)

    def call(glu, x, *weights):
        Wi, Wo = linear_with(*weights[:2]), linear_with(*weights[2:])
        return [glu(x, Wi if fused else lambda x: F.pad(Wi(x), (3, 0))[:, 3:], Wo, activation)]

    weights = parameters(width, 2 * inner, bias, dtype) + parameters(inner, width, bias, dtype)
    trial = Trial([random(tokens, width, dtype=dtype, scale=2), *weights], call)
    assert trial.error(glu.GLU(*(tile if each else () for each in fused or ())), reference.glu) < LIMITS[dtype]


@settings(max_examples=30)
@given(
    shape=st.sampled_from([(7, 768), (3, 37), (1, 5), (0, 8)]),
    kind=st.sampled_from([(False, 0), (False, 1), (False, 2), (True, 1)]),
    dropout=st.sampled_from([None, 0.0, 0.3]),
    rows=st.sampled_from([1, 2]),
    dtype=st.sampled_from([torch.float32, *HALVES]),
    narrow_stream=st.booleans(),
)
def test_add_norm(shape, kind, dropout, rows, dtype, narrow_stream):
    """With a dropout of None, nothing is added."""
    torch.manual_seed(0)
    (rms, count), exact = kind, torch.float32
    add_norm = norm.AddNorm(norm.Layout(rows, 8, 4, 3))  # so that each program takes several rows

    def ours(*inputs):
        torch.manual_seed(1)
        return add_norm(*inputs, 1e-5, rms, dtype, dropout or 0.0)

    def plain(stream, update, weight, bias):
        if update is not None:
            stream = stream + update * kept / (1 - dropout)
        y = stream if rms else stream - stream.mean(1, keepdim=True)
        y = y / (y.square().mean(1, keepdim=True) + 1e-5).sqrt()
        return stream, y * (1 if weight is None else weight) + (0 if bias is None else bias)

    weights = [random(shape[1], dtype=exact) if count > n else None for n in range(2)]
    stream = 3 + random(*shape, dtype=dtype if narrow_stream else exact)
    update = None if dropout is None else random(*shape, dtype=dtype)
    kept = ours(0 * stream, torch.ones_like(stream, dtype=dtype), None, None)[0] != 0
    assert Trial([stream, update, *weights], lambda run, *inputs: run(*inputs)).error(ours, plain) < LIMITS[dtype]


def test_dropout_is_independent_across_rows_columns_and_calls():
    torch.manual_seed(0)
    add_norm, ones = norm.AddNorm(norm.LAYOUTS[0]), torch.ones(48, 1024, device=DEVICE)
    first, second = (add_norm(0 * ones, ones, None, None, 1e-5, False, torch.float32, 0.25)[0] == 0 for _ in range(2))
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.01)
    for other in (second, first.roll(1, 0), *(first.roll(shift, 1) for shift in (1, 2, 4, 8, 128))):
        assert (first & other).float().mean().item() == pytest.approx(0.25**2, abs=0.006)


def test_the_start_up_check_sees_a_dropout_with_another_mask_in_its_backward_pass():
    def wrong(stream, update, *others):
        forward, backward = (reference.add_norm(stream, update, *others)[0] for _ in range(2))
        return forward.detach() + backward - backward.detach(), None

    arguments = (small_config(attn_out_dropout_prob=0.1), DEVICE, torch.float32)
    assert dropout_error(reference.add_norm, *arguments) < 1e-6 < 0.1 < dropout_error(wrong, *arguments)


@pytest.mark.parametrize("kernel", [cross_entropy.cross_entropy_chunk, CrossEntropyChunk(4096, 8)])
@pytest.mark.parametrize(("scale", "smoothing", "z_weight"), [(1.0, 0.0, 0.0), (0.7, 0.1, 0.01)])
@pytest.mark.parametrize(("targets", "vocabulary"), [(7, 20011), (13, 5), (0, 9)])
def test_cross_entropy(dtype, kernel, targets, vocabulary, scale, smoothing, z_weight, monkeypatch):
    torch.manual_seed(0)
    for limit in ("CPU_CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(cross_entropy, limit, 3 * vocabulary)
    inputs = [random(targets, 24, dtype=dtype), *parameters(24, vocabulary, True, torch.float32)]
    labels = torch.randint(vocabulary, (targets,), device=DEVICE)
    if targets:
        inputs[0][:3] = 8 * inputs[1][labels[:3]]  # so that some are right

    def chunked(*inputs):
        options = {"scale": scale, "smoothing": smoothing, "z_weight": z_weight, "kernel": kernel}
        return tuple(cross_entropy.linear_cross_entropy(*inputs, labels.int(), **options))

    def unfused(*inputs):
        logits = scale * F.linear(*inputs)
        z_loss = z_weight * logits.logsumexp(1).square().sum()
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing) + z_loss
        each = F.cross_entropy(logits.detach(), labels, reduction="none", label_smoothing=smoothing)
        return loss, z_loss.detach(), (logits.argmax(1) == labels).sum().double(), each

    assert Trial(inputs, lambda run, *inputs: run(*inputs)).error(chunked, unfused) < LIMITS[dtype]
    with torch.no_grad():
        evaluated = chunked(*inputs)
    torch.testing.assert_close(evaluated, chunked(*(x.requires_grad_() for x in inputs)))


def test_of_tied_logits_the_first_is_predicted_and_an_unknown_label_is_not_a_number():
    logits = torch.zeros(4, 100, device=DEVICE).index_fill_(1, torch.tensor([40, 45, 90], device=DEVICE), 1)
    labels = torch.tensor([40, 45, 90, 100], device=DEVICE)
    loss, _, correct = CrossEntropyChunk(32, 1)(logits, labels, 1.0, 0.0, 0.0, False)
    assert correct.tolist() == [1, 0, 0, 0] and loss.isnan().tolist() == [False, False, False, True]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_tile_that_a_gpu_is_offered(operation):
    """The interpreter takes an H100's, of which each appears in some candidate here."""
    sizes = {"hidden_size": 128, "intermediate_size": 144, "num_attention_heads": 2, "sliding_window": 128}
    config, gpu = small_config(**sizes), DEVICE if DEVICE.type == "cuda" else torch.device("meta")
    trial = OPERATIONS[operation].trial(
        config,
        [9, 1] if operation == "add_norm" else [131, 1],
        DEVICE,
        HALVES[-1],
        rope.Rope(rope.TILES[2]),
    )
    seen = set()
    for name, candidate in reversed(OPERATIONS[operation].candidates(config, gpu, HALVES[-1], wide=True).items()):
        tiles = set(enumerate(name.split()[1:] or ["cuBLAS"]))
        if name.startswith("triton") and (ON_A_REAL_GPU or not tiles & seen):
            seen |= tiles
            assert trial.error(candidate.run, OPERATIONS[operation].reference) < LIMITS[HALVES[-1]], name
    assert len(seen) > 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bert_layer": "postnorm", "normalization": "rmsnorm", "hidden_act": "silu", "attention_layer": "alibi"},
        {"bert_layer": "parallel_prenorm", "attention_layer": "rope_parallel", "mlp_layer": "parallel_glu"},
    ],
)
def test_a_whole_training_step(options):
    batch, labels = padded_batch([13, 2, 6])
    results = []
    for kernels in ("triton", "reference"):
        torch.manual_seed(0)
        model = FlexBertForMaskedLM(small_config(kernels=kernels, num_hidden_layers=2, **options)).to(DEVICE)
        model.bert.gradient_checkpointing = kernels == "triton"
        loss = model(**{name: value.to(DEVICE) for name, value in (batch | {"labels": labels}).items()}).loss
        loss.backward()
        results.append((loss, gradients(model)))
        assert {name.split()[0] for name in model.bert.kernels().names.values()} <= {
            "triton" if kernels == "triton" else "sdpa",
            kernels,
        }
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("operation", ["rope", "local_attention", "glu"])
def test_offsets_past_32_bits(operation):
    if not ON_A_REAL_GPU or torch.cuda.get_device_properties(DEVICE).total_memory < 60e9:
        pytest.skip("needs a real GPU of 60 GB")
    config = small_config(hidden_size=768, intermediate_size=1152, num_attention_heads=12)
    copies, dtype = 2**31 // (3 * 768 * 128) + 1, torch.bfloat16
    trial = OPERATIONS[operation].trial(config, [128] * copies, DEVICE, dtype, rope.Rope())
    trial.inputs[0][-128:] = trial.inputs[0][:128]
    for name, candidate in OPERATIONS[operation].candidates(config, DEVICE, dtype).items():
        if name.startswith("triton"):
            output = trial.run(candidate.run)[0]
            torch.testing.assert_close(output[-128:], output[:128], atol=0.05, rtol=0.05)
