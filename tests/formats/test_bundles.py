import io
import random
import struct
import warnings
import zipfile

import pytest

import circlepass
from circlepass import MismatchError, ModelError
from tests.support import build, ops_of, samples
from tests.support.command import invoke, refusal, valid
from tests.support.models import shared_paths

MODEL = samples.gelu_model()
WITH_LABELS = samples.with_zip(samples.gelu_model(count=1), labels=b"cat\ndog\n")
PLAIN = build(lambda op, x: op.SIN(x), samples.SHAPE)


def task(members, compression=zipfile.ZIP_STORED):
    """As MediaPipe lays one out: zeros before a header bring its member to a multiple of 4."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        archive.comment = b"a comment"
        for name, content in members.items():
            stream.write(bytes(4 - (stream.tell() + 30 + len(name.encode())) % 4))
            archive.start_dir = stream.tell()
            archive.writestr(zipfile.ZipInfo(name, (2020, 2, 3, 4, 5, 6)), content, compression)
    return stream.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert archive.comment == b"a comment"
        for info in archive.infolist():
            lengths = struct.unpack_from("<HH", data, info.header_offset + 26)
            assert (info.header_offset + 30 + sum(lengths)) % 16 == 0
            assert (info.compress_type, info.date_time) == (0, (2020, 2, 3, 4, 5, 6))
        return {name: archive.read(name) for name in archive.namelist()}


INNER = task({"detector.tflite": WITH_LABELS, "größe.bin": b"abc"})
TASK = task({"TOKENIZER": b"x" * 1001, "TF_LITE_PREFILL": MODEL, "hand.task": INNER, "b": PLAIN})


def test_each_model_of_a_task_is_optimized_and_all_else_stays():
    result = circlepass.optimize(TASK, strict=True)
    outer = members_of(result.data)
    inner = members_of(outer["hand.task"])
    assert list(outer) == ["TOKENIZER", "TF_LITE_PREFILL", "hand.task", "b"]
    assert (outer["TOKENIZER"], outer["b"], inner["größe.bin"]) == (b"x" * 1001, PLAIN, b"abc")
    assert outer["TF_LITE_PREFILL"] == circlepass.optimize(MODEL, verify=False).data
    assert inner["detector.tflite"] == circlepass.optimize(WITH_LABELS, verify=False).data
    assert result.report.after.operators["GELU"] == 3
    assert result.report.verification.status == "verified"
    assert circlepass.optimize(result.data).data == result.data
    circlepass.assert_parity(TASK, result.data)


def zipped(*members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of a name that it has already.
        for info, content in members:
            archive.writestr(info, content)
    return stream.getvalue()


@pytest.mark.parametrize("size", [40_000, 65_500, 65_531])
def test_a_huge_extra_field_is_kept(size):
    info = zipfile.ZipInfo("a")
    info.extra = struct.pack("<HH", 0x7777, size) + bytes(size)
    after = circlepass.optimize(zipped((info, MODEL)), verify=False).data
    with zipfile.ZipFile(io.BytesIO(after)) as archive:
        assert archive.getinfo("a").extra == info.extra
        assert ops_of(archive.read("a"))["GELU"] == 2
        assert after.index(archive.read("a")) % 16 == 0


def test_two_members_of_one_name_keep_two_verdicts():
    unrunnable = build(lambda op, x: op.call("CUSTOM:Own", x, like=x), samples.SHAPE)
    data = zipped(("a", MODEL), ("a", PLAIN))
    assert circlepass.optimize(data).report.verification.status == "verified"
    with pytest.raises(MismatchError, match="could not be shown"):
        circlepass.assert_parity(*[zipped(("a", unrunnable), ("a", PLAIN))] * 2)


@pytest.mark.parametrize("trailer", [b"signed", bytes(7), b"x" * 60_000], ids=len)
def test_bytes_after_a_bundle_are_kept(trailer, lm):
    for data in (TASK, lm.read_bytes()):
        after = circlepass.optimize(data + trailer, verify=False).data
        assert after == circlepass.optimize(data, verify=False).data + trailer
    with pytest.raises(MismatchError, match="bytes after"):
        circlepass.assert_parity(TASK + trailer, TASK)


def test_the_commands_take_a_bundle(tmp_path):
    (path := tmp_path / "in.task").write_bytes(TASK)
    reports = "--report", tmp_path / "r.json", "--report", tmp_path / "r.html"
    said = invoke("run", path, "-o", path, "--no-verify", *reports).stdout
    assert "hand.task/detector.tflite" in said
    report = valid((tmp_path / "r.json").read_text(), "report")
    assert [len(each["rewrites"]) > 0 for each in report["models"]] == [True, True, False]
    assert "GELU" in (tmp_path / "r.html").read_text()
    assert "would not change" in invoke("run", path, "--check").stdout
    facts = valid(invoke("inspect", path, "--json").stdout, "bundle")
    assert [bool(each["model"]) for each in facts["members"]] == [False, True, True, False, True]
    assert "größe.bin" in invoke("inspect", path).stdout
    assert "GELU(" in invoke("inspect", path, "--graph").stdout
    assert "one model" in refusal("run", path, "--check", "--input-shape", "x0=2,8")
    assert "bundle" in refusal("convert", path, "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"a": PLAIN, "words": b"two"}, "words: its bytes differ"),
        ({"a": build(lambda op, x: op.COS(x), samples.SHAPE), "words": b"one"}, "a: output"),
        ({"a": PLAIN}, "same members"),
    ],
)
def test_bundles_that_differ(other, cause):
    with pytest.raises(MismatchError, match=cause):
        circlepass.assert_parity(task({"a": PLAIN, "words": b"one"}), task(other))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TASK[:-200], "cut short or damaged"),
        (TASK.replace(b"xxxx", b"xxxy", 1), "checksum of TOKENIZER"),
        (task({"a": MODEL[:300]}), "a: the file is cut short"),
        (task({"a": MODEL}, zipfile.ZIP_DEFLATED), "compressed"),
        (task({"data.pkl": b"weights"}), "holds no model"),
    ],
    ids=["cut", "flipped", "bad model", "compressed", "foreign"],
)
def test_a_bad_task_is_refused(data, cause):
    with pytest.raises(ModelError, match=cause):
        circlepass.optimize(data)


@pytest.fixture
def lm(tmp_path):
    """Written by the makers' builder."""
    makers = pytest.importorskip("litert_lm_builder")
    builder = makers.LitertLmFileBuilder()
    for number, content in enumerate([MODEL, b"y" * 20_000, WITH_LABELS]):
        (tmp_path / str(number)).write_bytes(content)
    builder.add_tflite_model(str(tmp_path / "0"), makers.TfLiteModelType.PREFILL_DECODE)
    builder.add_generic_binary_data(str(tmp_path / "1"))
    builder.add_tflite_model(str(tmp_path / "2"), makers.TfLiteModelType.EMBEDDER)
    with (tmp_path / "in.litertlm").open("wb") as stream:
        builder.build(stream)
    return tmp_path / "in.litertlm"


def sections(path):
    """As the makers' reader finds them."""
    peek = pytest.importorskip("litert_lm_builder.litertlm_peek")
    listed, data = (
        peek.read_litertlm_header(path, io.StringIO()).SectionMetadata(),
        path.read_bytes(),
    )
    found = [listed.Objects(n) for n in range(listed.ObjectsLength())]
    assert not any(each.BeginOffset() % 16384 for each in found)
    return [(peek.get_model_type(s), data[s.BeginOffset() : s.EndOffset()]) for s in found]


def test_a_litertlm_keeps_its_header_and_other_sections(lm, tmp_path):
    assert "section 2 (tf_lite_embedder)" in invoke("run", lm, "-o", tmp_path / "out").stdout
    before, after = sections(lm), sections(tmp_path / "out")
    assert [kind for kind, _ in after] == [kind for kind, _ in before]
    assert after[1] == before[1]
    assert [ops_of(after[n][1])["GELU"] for n in (0, 2)] == [2, 1]
    headers = (each.read_bytes()[:16384] for each in (lm, tmp_path / "out"))
    assert sum(a != b for a, b in zip(*headers, strict=True)) <= 12


def test_damage_anywhere_in_a_header_is_told_or_harmless(lm):
    rng, refused = random.Random(0), 0
    for data, places in ((lm.read_bytes(), range(600)), (TASK, range(len(TASK) - 260, len(TASK)))):
        for _ in range(300):
            damaged = bytearray(data[: rng.choice([None, None, None, rng.choice(places)])])
            for place in rng.sample(places, 2):
                damaged[place : place + 1] = rng.randbytes(place < len(damaged))
            try:
                circlepass.optimize(damaged, [])
            except ModelError:
                refused += 1
    assert refused > 200


@pytest.mark.parametrize("path", shared_paths("models/bundles/*"), ids=lambda p: p.name)
def test_shared_bundles(path, tmp_path):
    result = circlepass.optimize(path, strict=True)
    result.save(tmp_path / "out")
    pairs = list(zip(sections(path), sections(tmp_path / "out"), strict=True))
    assert sum(old != new for old, new in pairs) == len(result.report.models)
    assert result.report.models or result.data == path.read_bytes()
