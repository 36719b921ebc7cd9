import pytest

from flexbert.config.duration import Duration
from flexbert.config.load import load_config
from flexbert.config.run import RunConfig
from flexbert.errors import UserError
from tests.support.project import CONFIG


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("autoresum=true", "Unknown key 'autoresum'. Did you mean 'autoresume'"),
        ("Max_Duration=5ba", "Did you mean 'max_duration'"),
        ("lr=0.1", "Did you mean 'optimizer.lr'"),
        ("model.model_config.value_residual=true", "model.model_config: Unknown key 'value_residual'"),
        ("model.model_config.hiden_size=8", "Did you mean 'hidden_size'"),
        ("train_loader.dataset.shufle=true", "train_loader.dataset: .* Did you mean 'shuffle'"),
        ("optimizer.name=sgd", "optimizer: Unknown optimizer 'sgd'. Choose from .*adamw"),
        ("global_train_batch_size=many", "global_train_batch_size: .*integer"),
        ("max_duration=5 tokens", "max_duration: '5 tokens' is not a duration"),
        ("max_duration=1dur", "max_duration: Give a length"),
        ("eval_interval=5m", "eval_interval: Wall time"),
        ("train_loader.batch_size_warmup_tokens=5ba", "Give this in tokens"),
        ("model.model_config.num_attention_heads=5", "must divide hidden_size"),
        ("model.model_config.mlp_layer=parallel_glu", "all three parallel"),
        ("seed=${nothing}", "cannot work out seed"),
        ("load_path=a/{stage}/b", "no top-level key 'stage'"),
        ("save_folder=null", "autoresume needs a save_folder"),
        ("--seed", "key=value"),
        ("model.model_config.rotary_emb_base_local=1e4", "Did you mean 'local_attn_rotary_emb_base'"),
        ("model.model_config.local_attention=64", "Did you mean 'sliding_window'"),
        ("scheduler.t_warmup=100", "scheduler.t_warmup: 100 has no unit. Write 100ba"),
        ("algorithms.ema.half_life=100", "100 has no unit"),
        pytest.param("seed=" + "[" * 300 + "]" * 300, "limit of 32 levels", id="brackets"),
    ],
)
def test_a_mistake_names_its_key_and_fix(project, override, message):
    with pytest.raises(UserError, match=message):
        project.config(override)


def test_top_level_keys_may_be_variables(project):
    config = project.config("seeds=3", "seed=${seeds}", "stage=first", "load_path=runs/{stage}/{run_name}")
    assert (config.seed, config.load_path) == (3, "runs/first/run")


def test_a_config_may_extend_another(project):
    (project.folder / "stages").mkdir()
    (project.folder / "stages/long.yaml").write_text("extends: ../config.yaml\nmax_seq_len: 64\noptimizer: {lr: 1.0}")
    assert load_config("stages/long.yaml").to_dict() == project.config("max_seq_len=64", "optimizer.lr=1").to_dict()
    (project.folder / "config.yaml").write_text("extends: stages/long.yaml")
    with pytest.raises(UserError, match="extends itself"):
        project.config()


def test_keys_without_effect_are_accepted(project):
    needless = ["spin_dataloaders=true", "train_loader.packing_buffer_size=9", "model.model_config.padding=padded"]
    assert project.config(*needless).model.architecture == project.config().model.architecture


def test_a_blank_callback_is_on_and_a_blank_section_is_empty(project):
    config = project.config("callbacks.lr_monitor=", "callbacks.scheduled_gc=false", "loggers=")
    assert list(config.callbacks.enabled()) == ["lr_monitor"] and not config.loggers.enabled()


def test_a_config_survives_being_stored(project):
    config = project.config("callbacks.lr_monitor={}", "save_interval=1h30m")
    assert RunConfig.model_validate(config.to_dict()).to_dict() == config.to_dict()


@pytest.mark.parametrize(
    ("text", "value", "unit"),
    [
        ("1_198_510_347_253tok", 1_198_510_347_253, "tok"),
        ("1.5e9tok", 1_500_000_000, "tok"),
        ("0.06dur", 0.06, "dur"),
        (3, 3, "ep"),
        ("1h30m10s", 5410, "sec"),
        ("20min", 1200, "sec"),
    ],
)
def test_durations(text, value, unit):
    assert Duration.parse(text) == Duration(value, unit)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_config_as_editors_save_it(project, encoding, newline):
    (project.folder / "saved.yaml").write_text("# café\n" + CONFIG, encoding=encoding, newline=newline)
    assert load_config("saved.yaml") == project.config()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no"),
        (b"a:\n\tb: 1", "line 2.*spaces, not tabs"),
        (b"seed: 1\nseed: 2", "duplicate key"),
        (b"a: 1\n# caf\xe9", "line 2, is not UTF-8"),
        (b"seed: 1", "max_duration: This key is required"),
    ],
)
def test_a_broken_file(tmp_path, content, message):
    (tmp_path / "broken.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "broken.yaml")


def test_a_duration_with_no_unit_is_epochs_and_is_pointed_out(project, caplog):
    assert str(project.config("max_duration=40", "eval_interval=0").max_duration) == "40ep"
    assert [record.message for record in caplog.records] == [
        "max_duration has no unit, so it means 40 epochs. For steps, write 40ba."
    ]


def with_lines(project, lines, *overrides):
    (project.folder / "more.yaml").write_text(f"{CONFIG}\n{lines}\n")
    return load_config("more.yaml", overrides)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("skip_batches_in_range: {ranges: [[1, 2]]}", "section 'skip_batches_in_range'.*skip_steps"),
        ("curriculum: [{until: 5}]", "section 'curriculum'"),
        ("sliding_window: 64", "Did you mean 'model.model_config.sliding_window'"),
        ("MLM-Probability: 0.5", "Did you mean 'train_loader.dataset.mlm_probability'"),
        ("rotary_emb_base_local: 1e4", "model_config.local_attn_rotary_emb_base"),
        ("model_config: {hidden_size: 8}", "Did you mean"),
        ("optimizer.lr: 1e-4", "nest each of its parts"),
    ],
)
def test_a_top_level_key_that_was_meant_to_do_something_is_refused(project, lines, message):
    with pytest.raises(UserError, match=message):
        with_lines(project, lines)


def test_other_variables_load(project, caplog):
    lines = "owner: me\nlr: 3\nshared: &size {n: 1}\ncopy: ${sizes.n}\nsizes: *size\nsplit: a\nseed: ${oc.select:copy}"
    config = with_lines(project, f"{lines}\nload_path: ${{split}}", "load_path=b", "train_loader.dataset.max_seq_len=9")
    assert (config.seed, config.load_path) == (1, "b")
    assert [message.split("'")[1] for message in caplog.messages] == ["lr", "owner"]


def test_paths_and_names_stay_as_they_were_typed(project):
    config = with_lines(project, "load_path: 1.10", "run_name=1e-3", "train_loader.dataset.split=010", "seed=010")
    assert (config.load_path, config.save_folder, config.train_loader.dataset.split) == ("1.10", "1e-3", "010")
    task = project.config("task={train: [2.50, a], eval: 1_0, label_names: [no, yes]}").task
    assert (task.train, task.eval, task.label_names) == (["2.50", "a"], {"default": ["1_0"]}, ["no", "yes"])


def test_null_removes_an_inherited_stream(project):
    streams = "train_loader: {dataset: {streams: {%s}}}"
    (project.folder / "both.yaml").write_text("extends: config.yaml\n" + streams % "en: {split: a}, de: {}, fr: ")
    (project.folder / "fewer.yaml").write_text("extends: both.yaml\n" + streams % "en: null")
    assert list(load_config("fewer.yaml").train_loader.dataset.streams) == ["de", "fr"]
    assert list(load_config("fewer.yaml", ["train_loader.dataset.streams.de=null"]).train_loader.dataset.streams) == [
        "fr"
    ]
    with pytest.raises(UserError, match=r"no 'eng' to remove\. Did you mean 'en'"):
        load_config("both.yaml", ["train_loader.dataset.streams.eng=null"])


@pytest.mark.parametrize(
    "lines",
    [
        "a0: x\n" + "\n".join(f"a{n + 1}: [{', '.join([repr(f'${{a{n}}}')] * 9)}]" for n in range(12)),
        "a0: x\n" + "\n".join(f"a{n + 1}: {f'${{a{n}}}' * 9}" for n in range(12)),
        "b:\n  a0: x\n" + "\n".join(f"  a{n + 1}: {f'${{oc.select:.a{n}}}' * 9}" for n in range(12)),
        "a0: x\n" + "\n".join(f"a{n + 1}: ${{a{n}}}" for n in reversed(range(500))),
        "a0: &a0 x\n" + "\n".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)),
        "a: " + "[" * 100_000 + "]" * 100_000,
        "a: " + "${" * 300 + "b" + "}" * 300,
    ],
    ids=["lists", "strings", "relative", "chain", "aliases", "brackets", "variables"],
)
def test_a_config_past_a_limit_is_refused(project, lines):
    with pytest.raises(UserError, match=r"limit of|maximum nesting depth"):
        with_lines(project, lines)


def test_half_a_warmup_is_none_and_is_pointed_out(project, caplog):
    assert project.batch(1, "train_loader.batch_size_warmup_min_size=null")["tokens"] > 7 * 32
    project.config("train_loader.batch_size_warmup_min_size=null")
    assert "no warmup, as in upstream, because train_loader.batch_size_warmup_min_size is not set" in caplog.text
