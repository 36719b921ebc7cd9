"""The distilled loss against its unchunked form, and the student's first weights."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import flexbert
from flexbert.convert.warm_start import spaced_layers
from flexbert.data.batch import StepBatch
from flexbert.data.collate import stream_layout
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks import distillation
from tests.convert.test_export import save
from tests.support.corpus import write_tokenizer
from tests.support.models import DEVICE, gradients, padded_batch, small_config

TEACHER = "objective={name: masked_lm, teacher: {path: teacher}}"


class MostLogits(TorchDispatchMode):
    """The most rows of any tensor that is as wide as a vocabulary."""

    rows = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if torch.is_tensor(result) and result.ndim == 2 and result.shape[1] in (96, 104) and result.is_contiguous():
            self.rows = max(self.rows, len(result))
        return result


@pytest.mark.parametrize(
    ("weight", "temperature", "options"),
    [
        (0.5, 2.0, {}),
        (1.0, 1.0, {"kernels": "triton", "attention_backend": "sdpa", "num_hidden_layers": 1}),
        (0.3, 4.0, {"loss_kwargs": {"label_smoothing": 0.1, "logit_scale": 0.7, "lse_square_scale": 0.01}}),
    ],
)
def test_the_loss_and_gradients_are_the_unchunked_ones(project, monkeypatch, weight, temperature, options):
    for name in ("CPU_CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(f"flexbert.kernels.cross_entropy.{name}", 104 * 35)
    monkeypatch.setattr(distillation, "BLOCK_LOGITS", 104 * 20)
    teacher = save(
        project, "teacher", vocab_size=104, hidden_size=18, intermediate_size=20, loss_kwargs={"logit_scale": 2}
    )
    sizes = {"vocab_size": 104, "hidden_size": 16, "num_attention_heads": 2}  # both are padded past the tokenizer's 96
    student = flexbert.FlexBertForMaskedLM(small_config(**sizes | options)).to(DEVICE)
    config = project.config(TEACHER, f"objective.teacher={{weight: {weight}, temperature: {temperature}}}")

    padded, _ = padded_batch([50, 20])
    tokens = padded["input_ids"][real := padded["attention_mask"].bool()]
    arrays = {"input_ids": tokens.int(), "target_indices": torch.arange(2, 70).int(), "labels": tokens[:-2].int()}
    arrays = {name: each.numpy() for name, each in arrays.items()} | stream_layout(real.sum(1).numpy())
    batch, lesson = (
        StepBatch.single(arrays).to(DEVICE),
        distillation.Teacher(
            distillation.TeacherConfig(**config.objective.teacher), load_tokenizer("tokenizer"), False
        ),
    )
    output, parts = lesson.distillation_loss(student, batch)
    output.loss.backward()
    found = gradients(student)
    student.zero_grad()
    assert not student.bert.kernels().failures

    own, padded = student.config.loss_kwargs, {name: each.to(DEVICE) for name, each in padded.items()}
    ours, theirs = (
        own.logit_scale * student(**padded).logits[real][2:],
        2 * teacher.to(DEVICE)(**padded).logits[real][2:].detach(),
    )
    hard = F.cross_entropy(ours, tokens[:-2].to(DEVICE), label_smoothing=own.label_smoothing)
    softened = [(each[:, :96] / temperature).log_softmax(1) for each in (ours, theirs)]
    divergence = F.kl_div(*softened, log_target=True, reduction="batchmean")
    z_loss = own.lse_square_scale * ours.logsumexp(1).square().mean()
    (loss := (1 - weight) * (hard + z_loss) + weight * temperature**2 * divergence).backward()
    torch.testing.assert_close([output.loss, parts["cross_entropy"], parts["teacher_kl"]], [loss, hard, divergence])
    torch.testing.assert_close(found, gradients(student), atol=1e-5, rtol=1e-4)

    if not options:
        with MostLogits() as most:
            lesson.distillation_loss(student, batch)
        assert most.rows == 34  # of 68 targets


def test_the_student_starts_from_the_teachers_layers(project):
    teacher = flexbert.train(
        "config.yaml", "max_duration=1ba", "run_name=teacher", "model.model_config.num_hidden_layers=5"
    ).model
    for layers, second in (("true", 3), ("[0, 2]", 2)):
        settings = (
            TEACHER,
            f"objective.teacher.copy_layers={layers}",
            "optimizer.freeze.roles=[matrix, embedding, head]",
        )
        student = flexbert.train("config.yaml", *settings, "max_duration=1ba", f"run_name=from-{second}").model
        for theirs, ours in ((0, 0), (second, 1)):
            assert torch.equal(student.bert.blocks[ours].attn.Wqkv.weight, teacher.bert.blocks[theirs].attn.Wqkv.weight)
        assert torch.equal(student.decoder.weight, teacher.decoder.weight)
        assert torch.equal(student.head.dense.weight, teacher.head.dense.weight)


@pytest.mark.parametrize(("depth", "layers"), [(1, [0]), (7, [0, 4, 7, 9, 14, 17, 21]), (22, list(range(22)))])
def test_local_layers_come_from_local_ones(depth, layers):
    teacher, student = (small_config(num_hidden_layers=each, global_attn_every_n_layers=3) for each in (22, depth))
    assert spaced_layers(teacher, student) == layers


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.tokenizer_name=other", "another vocabulary"),
        ("objective.name=causal_lm", "is an encoder"),
        ("objective.teacher.copy_layers=true", "give the student the teacher's model_config"),
        ("objective.teacher.copy_layers=[0, 3]", "must list 2 of the teacher's layers, 0 to 2"),
        ("objective.teacher.path=absent.pt", "absent.pt"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(project, override, message):
    save(project, "teacher")
    other = write_tokenizer(project.folder / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace('"w7"', '"seven"'))
    with pytest.raises(UserError, match=message):
        flexbert.train("config.yaml", TEACHER, override)


def test_a_resume_says_that_the_teacher_has_changed(project, caplog):
    for steps in (1, 2):
        assert "has changed" not in caplog.text
        save(project, "teacher")
        flexbert.train("config.yaml", TEACHER, f"max_duration={steps}ba")
    assert "the teacher has changed" in caplog.text
