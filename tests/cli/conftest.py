import pytest

from tests.support import samples


@pytest.fixture
def save(tmp_path):
    def write(data, name="in.tflite"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture
def model(save):
    return save(samples.gelu_model())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tflite"
