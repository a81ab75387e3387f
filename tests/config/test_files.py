"""Files as people save them, overrides, `dump`, and the starter configs."""

import json
import os
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import optaxext as ox

CONFIG = {
    "learning_rate": 0.001,
    "optimizer": {"name": "adafactor", "clipping_threshold": None},
    "groups": {"tête": {"select": "head/*", "optimizer": "adam"}, "default": {}},
}
TEXTS = {
    "yaml": """\
learning_rate: 1e-3
optimizer: {name: adafactor, clipping_threshold: None}
groups:
  tête:
    select: head/*
    optimizer: adam
  default:
""",
    "toml": """\
learning_rate = 1e-3
optimizer = {name = "adafactor", clipping_threshold = "none"}
[groups."tête"]
select = "head/*"
optimizer = "adam"
[groups.default]
""",
    "json": json.dumps(CONFIG, indent=2, ensure_ascii=False) + "\n",
}
SAVED = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "code fence": lambda text: f"```text\n{text}```\n".encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=()):
        (tmp_path / "run.yaml").write_text(text, encoding="utf-8")
        return ox.config.load(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("suffix", TEXTS)
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, suffix, way):
    file = tmp_path / f"run.{suffix.upper()}"
    file.write_bytes(SAVED[way](TEXTS[suffix]))
    assert ox.config.load(str(file)) == CONFIG


@pytest.mark.parametrize(
    ("text", "number"), [("1e-3", 0.001), ("1E3", 1000), ("+1.e-1", 0.1), (".5", 0.5), ("010", 10), ("1_000", 1000)]
)
def test_yaml_numbers_read_as_python_reads_them(load, text, number):
    assert load(f"learning_rate: {text}") == {"learning_rate": number}


def test_yaml_keys_stay_text(load):
    assert list(load("groups: {no: {select: a}, 1: {select: b}, fuse: }")["groups"]) == ["no", "1", "fuse"]


def test_an_override_changes_one_use_of_an_anchor(load):
    text = "groups:\n  a: &a {select: x, optimizer: {name: adafactor}}\n  b: {select: y, <<: *a}"
    assert load(text, ["groups.a.optimizer.eps=0"])["groups"] == {
        "a": {"select": "x", "optimizer": {"name": "adafactor", "eps": 0}},
        "b": {"select": "y", "optimizer": {"name": "adafactor"}},
    }


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("clip_norm: 1", ["clip_norm=2", "Clip_Norm = 3e-4"], {"clip_norm": 0.0003}),
        ("clip_norm: -1", "clip_norm=null", {"clip_norm": None}),
        ("{}", {"optimizer.eps": 0.1}, {"optimizer": {"name": "adafactor", "eps": 0.1}}),
        ("optimizer: torch", ["optimizer.eps=[null, 1]"], {"optimizer": {"name": "torch", "eps": [None, 1]}}),
        ("optimizer: [clip]", ["optimizer[0].max_delta=1"], {"optimizer": [{"name": "clip", "max_delta": 1}]}),
        ("accumulate: 4", ["accumulate.on_nonfinite=emit"], {"accumulate": {"rule": 4, "on_nonfinite": "emit"}}),
        ("{}", ['groups."a.b".select=**/bias'], {"groups": {"default": {}, "a.b": {"select": "**/bias"}}}),
        (
            "optimizer: {name: torch, d: 2}",
            ["groups.default.optimizer.lr=1"],
            {
                "optimizer": {"name": "torch", "d": 2},
                "groups": {"default": {"optimizer": {"name": "torch", "d": 2, "lr": 1}}},
            },
        ),
    ],
)
def test_overrides_replace_and_add_keys(load, text, overrides, expected):
    assert load(text, overrides) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learning_rate", "path=value"),
        ("learning_rate=", "path=value"),
        ("a..b=1", "path=value"),
        ("learning_rate=[1", "Not valid YAML"),
        ("learning_rate.peak=1", "has no keys"),
        ("optimizer.1.b1=0", "list of 1"),
        ("groups.embed.learning_rte=1", "groups.embed.learning_rte: .*Did you mean 'learning_rate'"),
        ("groups.embd.learning_rate=1", "groups.embd: .*Did you mean 'embed'"),
    ],
)
def test_a_mistake_in_an_override_names_the_override(load, override, message):
    with pytest.raises(ValueError, match=message) as raised:
        load("{learning_rate: 1, optimizer: [adam], groups: {embed: {select: x}}}", ["clip_norm=1", override])
    assert f"run.yaml, override {override!r}: " in str(raised.value)


TEXT = st.sampled_from(["1e-3", "no", "010", "~", "<<", "**/a", "a\xa0b", "a\r\nb", "```"]) | st.text(min_size=1)


@pytest.mark.parametrize("suffix", TEXTS)
@given(st.dictionaries(TEXT, TEXT, min_size=1, max_size=4), st.floats(0, 1e30))
def test_a_dumped_config_loads_as_it_was_with_its_groups_in_order(tmp_path, suffix, selectors, rate):
    groups = {name: {"select": glob, "schedule": None} for name, glob in selectors.items()} | {"the rest": None}
    config = {
        "optimizer": ["zero_nans", {"name": "torch", "eps": [None, 1e-3]}],
        "groups": groups,
        "learning_rate": rate,
    }
    ox.config.dump(config, tmp_path / f"run.{suffix}")
    loaded = ox.config.load(tmp_path / f"run.{suffix}")
    assert loaded == config | {"groups": groups | {"the rest": {}}}
    assert list(loaded["groups"]) == list(groups)


def test_a_failed_dump_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    file = tmp_path / "run.yaml"
    file.write_text("old")
    with pytest.raises(ValueError, match=r"run\.yaml was not written: optimizer"):
        ox.config.dump({"optimizer": object()}, file)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*run\.yaml"):
        ox.config.dump(CONFIG, file)
    assert file.read_text() == "old"
    assert list(tmp_path.iterdir()) == [file]


def test_dump_writes_through_a_link_and_keeps_permissions(tmp_path):
    file, link = tmp_path / "run.json", tmp_path / "link.json"
    file.touch(0o600)
    link.symlink_to(file)
    ox.config.dump(CONFIG, link)
    assert json.loads(file.read_text(encoding="utf-8")) == CONFIG
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("pretrain.yaml", {"embed", "vectors", "default"}),
        ("finetune.toml", {"head", "default"}),
        ("t5.json", {"default"}),
    ],
)
@pytest.mark.lenient
def test_the_starter_configs_fit_the_paths_of_the_demo(name, groups):
    vector, matrix = jnp.ones(2), jnp.ones((2, 2))
    params = {
        "embed": {"embedding": matrix},
        "position": {"embedding": matrix},
        "encoder": {"layers": [{"kernel": matrix, "bias": vector, "scale": vector}]},
        "norm": {"scale": vector, "bias": vector},
        "head": {"kernel": matrix, "bias": vector},
    }
    tx = ox.config.build(ox.config.load(pathlib.Path(ox.__file__).parent / "demo" / "configs" / name))
    assert jax.eval_shape(lambda: ox.learning_rates(tx.update(params, tx.init(params), params)[1])).keys() == groups


def test_the_yaml_examples_in_the_docs_load(load):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "configs.md").read_text(encoding="utf-8")
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    assert all(load(example) for example in examples)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
@given(name=st.text("abcéêñßÜ“”€", min_size=1, max_size=8), comment=st.text("ab +-~{}é“", max_size=30))
def test_a_short_file_keeps_its_accents_in_every_encoding(tmp_path, encoding, name, comment):
    raw = f"# {comment}\ngroups: {{x{name}: {{}}}}\n".encode(encoding)
    assume(encoding != "cp1252" or raw.decode(errors="ignore").isascii())  # else it may as well be UTF-8
    (tmp_path / "run.yaml").write_bytes(raw)
    assert ox.config.load(tmp_path / "run.yaml") == {"groups": {f"x{name}": {}}}


@pytest.mark.parametrize("text", ['{"groups"\n:\t{"\\ud83d\\ude42\\/": {}}}', '\t{"groups":{"🙂/":{}}}'])
def test_json_that_is_no_yaml_still_loads(tmp_path, text):
    (tmp_path / "run.json").write_text(text, encoding="utf-8")
    assert ox.config.load(tmp_path / "run.json") == {"groups": {"🙂/": {}}}


@pytest.mark.parametrize("stray", [b"\x92", b"\xe9", b"\xff\xff", b"\x81"])
@pytest.mark.parametrize("suffix", ["yaml", "toml"])
def test_a_stray_byte_in_utf8_is_an_error_and_garbles_no_accent(tmp_path, suffix, stray):
    (tmp_path / f"run.{suffix}").write_bytes(TEXTS[suffix].encode() + b"# " + stray)
    with pytest.raises(ValueError, match=r"mixes encodings\. Save it as UTF-8"):
        ox.config.load(tmp_path / f"run.{suffix}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fuse: yes\nplateau: Off\nskip_spikes: ON", {"fuse": True, "plateau": False, "skip_spikes": True}),
        ("clip_norm:\t.5e1\t# five\n\t\nfuse: no", {"clip_norm": 5, "fuse": False}),
        (
            "accumulate: 0x10\noptimizer: {name: adafactor, decay_offset: 0o17, axes: {rows: [0b1], cols: 0x0}}",
            {
                "accumulate": 16,
                "optimizer": {"name": "adafactor", "decay_offset": 15, "axes": {"rows": [1], "cols": 0}},
            },
        ),
        ("groups: {a: {select: 0x10, accumulate: 0x10}}", {"groups": {"a": {"select": "0x10", "accumulate": 16}}}),
        ("# encoding: cp1252\ngroups: {tête: {}}", {"groups": {"tête": {}}}),
        ("groups: {a: {select: x}, rest:}", {"groups": {"a": {"select": "x"}, "rest": {}}}),
        (
            "groups: {a: {select: ['no', !!str yes, y, 2024-01-01, 0x10, 1:30, 'a\tb']}}",
            {"groups": {"a": {"select": ["no", "yes", "y", "2024-01-01", "0x10", "1:30", "a\tb"]}}},
        ),
    ],
)
def test_yaml_words_and_tabs_mean_what_people_mean_by_them(load, text, expected):
    assert load(text) == expected


def test_a_prefixed_integer_is_a_number_in_an_override_but_not_in_quotes(tmp_path):
    (file := tmp_path / "run.yaml").write_text("accumulate: '0x10'")
    assert ox.config.load(file, ["accumulate=0o17"]) == {"accumulate": 15}
    with pytest.raises(ValueError, match="without quotes"):
        ox.config.load(file)
    with pytest.raises(ValueError, match="fit 64 bits"):
        ox.config.load(file, [f"accumulate={2**64:#x}"])
