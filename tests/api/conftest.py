import pytest


@pytest.fixture(scope="module")
def s3_server():
    from tests.support.servers import S3  # Only some environments have moto.

    with S3().running() as running:
        yield running


@pytest.fixture
def s3(s3_server, monkeypatch):
    s3_server.reset()
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setattr("fastconv.io.remote.store.RETRY_DELAYS", (0,) * 4)
    return s3_server
