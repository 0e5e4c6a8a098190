import json
import struct

import numpy as np
import pytest

from circlepass import load
from circlepass.cli.luci import switches
from circlepass.rewrite.registry import builtin_passes
from tests.support import SHARED, build, needs_shared, ops_of, raw, samples, weights
from tests.support.command import invoke, refusal


@pytest.fixture
def model(save):
    return save(samples.gelu_model("circle", count=1), "in.circle")


def test_every_switch_is_a_pass():
    assert builtin_passes().keys() >= switches.PASSES | switches.INTERFACE_PASSES


@needs_shared
def test_the_switches_are_lucis():
    theirs = json.loads((SHARED / "luci" / "switches.json").read_text())
    assert (set(theirs["passes"]), set(theirs["o1"])) == (switches.PASSES, switches.O1)
    usage = invoke("circle2circle", "--help").stdout
    assert not [flag for flag in theirs["other_flags"] if f"--{flag}" not in usage]


def test_flags_and_paths_mix_and_success_is_silent(model, out):
    assert not invoke("circle2circle", model, "--fuse_gelu", out, "--fold_mul").output
    assert ops_of(out.read_bytes())["GELU"] == 1
    assert "fuse_gelu" in invoke("circle2circle", "-V", "--fuse_gelu", model, out).stderr


def test_all_switches_at_once_end(model, out):
    invoke("circle2circle", *(f"--{name}" for name in switches.PASSES), model, out)
    assert ops_of(out.read_bytes())["GELU"] == 1


def test_exit_statuses(model, out, save):
    assert refusal("circle2circle", save(b"damaged"), out, status=1).startswith("ERROR: ")
    invoke("circle2circle", model, status=255)
    invoke("circle2circle", "--fuse_gel", model, out, status=255)
    assert "block_size" in refusal(
        "circle2circle", "--sparsify_tensor", "t", model, out, status=255
    )
    assert "no tensor" in refusal("circle2circle", "--change_outputs", "no", model, out, status=255)
    assert not out.exists()


def test_warnings_can_be_muted(save, out):
    tflite = save(build(lambda op, x: op.FULLY_CONNECTED(x, weights(16, 4), None), (1, 4)))
    words = "circle2circle", "--shuffle_weight_to_16x1float32", tflite, out
    assert "only in Circle" in invoke(*words).stderr
    assert not invoke(*words, "--mute_warnings").stderr


def test_change_outputs(model, out):
    name = load(model).main.nodes[0].output.name
    invoke("circle2circle", "--change_outputs", name, model, out)
    assert [value.name for value in load(out).main.outputs] == [name]
    assert ops_of(out.read_bytes()) == {"FULLY_CONNECTED": 1}


def test_sparsify(save, out):
    def body(op, x):
        constant = op.constant(np.kron(np.eye(4), np.ones((1, 4))))
        constant.name = "w"
        return op.FULLY_CONNECTED(x, constant, None)

    flags = (
        "--sparsify_traversal_order",
        "0,1,2",
        "--sparsify_block_map",
        1,
        "--sparsify_block_size",
        4,
    )
    invoke("circle2circle", "--sparsify_tensor", "w", *flags, save(build(body, (1, 16))), out)
    sparse = load(out).main.nodes[0].inputs[1]
    assert sparse.sparsity is not None
    assert len(sparse.buffer) == 16 * 4


def test_profile_tables_are_written_and_stay_right(model, out):
    def table(*entries):
        words = [word for number, ids in enumerate(entries) for word in (number, len(ids), *ids)]
        return struct.pack(f"<{len(words) + 1}I", len(entries), *words)

    invoke("circle2circle", "--generate_profile_data", model, out)
    first = raw.metadata(out.read_bytes())
    assert first["ONE_op_table"] == table(*([number] for number in range(7)))
    assert first["ONE_source_table"].endswith(struct.pack("<2I", 6, 3) + b"y0\0")
    for flags in (["--fuse_gelu"], ["--generate_profile_data"]):
        invoke("circle2circle", *flags, out, out)
        fused = {"ONE_op_table": table([0], [1, 2, 3, 4, 5], [6])}
        assert raw.metadata(out.read_bytes()) == first | fused


def config(model, out, *lines):
    return "\n".join(["[one-optimize]", f"input_path={model}", f"output_path = {out}", *lines])


@pytest.mark.parametrize(
    ("lines", "words", "is_fused"),
    [
        (["fuse_gelu=True"], [], True),
        (["fuse_gelu: n  ; a comment"], [], False),
        ([], ["--O1"], True),
        (["fuse_gelu=FALSE"], ["-O1"], False),
        (["fuse_gelu="], ["-O1"], True),
        (["fuse_gelu=False"], ["--fuse_gel"], True),
        (["[DEFAULT]", "fuse_gelu=1", "[other]", "key=ignored"], [], True),
    ],
)
def test_one_optimize_takes_the_first_setting(model, out, save, lines, words, is_fused):
    invoke("one-optimize", "-C", save(config(model, out, *lines).encode(), "a.cfg"), *words)
    assert ("GELU" in ops_of(out.read_bytes())) == is_fused
    assert ("--fuse_gelu" in out.with_name("out.tflite.log").read_text()) == is_fused


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_people_save_it(model, out, save, encoding):
    text = config(model, out, "# réglages", "  Fuse_Gelu = true ").replace("\n", "\r\n")
    invoke("one-optimize", "-C", save(text.encode(encoding), "a.cfg"))
    assert "GELU" in ops_of(out.read_bytes())


def test_one_optimizes_exit_statuses(model, out, save):
    def attempt(text, status):
        return invoke("one-optimize", "-C", save(text.encode(), "a.cfg"), status=status).stderr

    assert "unknown key 'include'" in attempt(config(model, out, "include=O1"), 2)
    assert "--input_path" in attempt("[one-optimize]", 2)
    assert "no section [one-optimize]" in attempt("[onecc]", 255)
    assert "malformed" in attempt("fuse_gelu=True", 255)
    assert "circle2circle: ERROR" in attempt(config("missing.circle", out), 1)
    assert "cannot read" in refusal("one-optimize", "-C", "missing.cfg", status=255)
    assert "only O1" in refusal("one-optimize", "-i", model, "-o", out, "-O2", status=255)


def test_one_optimize_expands_the_home_folder(model, out, save, tmp_path):
    save(config(f"~/{model.name}", f"~/{out.name}", "fuse_gelu=True").encode(), "a.cfg")
    invoke("one-optimize", "--config=~/a.cfg", env={"HOME": str(tmp_path)})
    assert "GELU" in ops_of(out.read_bytes())
    assert out.with_name("out.tflite.log").exists()


@pytest.mark.parametrize("installation", ["ours", "theirs"])
def test_one_optimize_finds_a_users_own_group(model, out, tmp_path, monkeypatch, installation):
    for folder in ("theirs/bin", "linked", f"{installation}/optimization"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "theirs/bin/one-optimize").touch(0o755)
    (tmp_path / "linked/one-optimize").symlink_to(tmp_path / "theirs/bin/one-optimize")
    monkeypatch.setenv("PATH", str(tmp_path / "linked"))
    monkeypatch.setattr("sys.prefix", str(tmp_path / "ours"))
    group = tmp_path / installation / "optimization/OMine.cfg"
    group.write_text("[one-optimize]\nfuse_gelu=True")
    words = "one-optimize", "-i", model, "-o", out
    invoke(*words, "-OMine")
    assert "GELU" in ops_of(out.read_bytes())
    assert "only O1, OMine: put O2.cfg in" in refusal(*words, "-O2", status=255)
    group.write_text("[one-optimize]\nfuse_gleu=True")
    assert "group OMine has the unknown key" in invoke(*words, "-OMine", status=2).stderr
