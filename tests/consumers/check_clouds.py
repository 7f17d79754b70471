"""`az://` on Azurite and `gs://` on fake-gcs-server, whose programs must be on PATH. Run by `make test-clouds`."""

import base64
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

import pytest

import fastconv
from tests.support.checkpoints import assert_same_tensors, read_hf
from tests.support.models import write_llama

ACCOUNT, KEY = "fastconv", base64.b64encode(b"test-secret-key").decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, **variables):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command.split(), env=os.environ | variables, **quiet) as server:
        try:
            while True:
                assert server.poll() is None, f"{command} has ended"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


class Azure:
    scheme = "az"

    @contextmanager
    def running(self):
        from azure.storage.blob import ContainerClient

        port = free_port()
        command = f"azurite-blob --blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry"
        with serving(f"{command} --skipApiVersionCheck", port, AZURITE_ACCOUNTS=f"{ACCOUNT}:{KEY}") as self.url:
            connection = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={self.url}/{ACCOUNT}"
            self.variables = {"AZURE_STORAGE_CONNECTION_STRING": connection, "AZURE_MSI_ENDPOINT": self.url}
            self._container = ContainerClient.from_connection_string(connection, "models")
            self._container.create_container()
            yield self

    def put(self, key, data):
        self._container.upload_blob(key, data, overwrite=True)


class Google:
    scheme = "gs"

    @contextmanager
    def running(self):
        port = free_port()
        command = f"fake-gcs-server -scheme http -backend memory -host 127.0.0.1 -port {port}"
        with serving(f"{command} -public-host 127.0.0.1:{port}", port) as self.url:
            self.variables = {"GOOGLE_BASE_URL": self.url, "GOOGLE_BEARER_TOKEN": "test", "NO_GCE_CHECK": "true"}
            self.variables["GCE_METADATA_HOST"] = f"127.0.0.1:{port}"
            self._post("storage/v1/b", json.dumps({"name": "models"}).encode())
            yield self

    def _post(self, path, data):
        urlopen(Request(f"{self.url}/{path}", data, {"Content-Type": "application/json"})).close()

    def put(self, key, data):
        self._post(f"upload/storage/v1/b/models/o?uploadType=media&name={key}", data)


@pytest.fixture(scope="module", params=[Azure, Google])
def cloud(request):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
            patch.delenv(name)
        patch.setenv("NO_PROXY", "127.0.0.1")
        with request.param().running() as running:
            for name, value in running.variables.items():
                patch.setenv(name, value)
            yield running


def upload(cloud, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            cloud.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    return f"{cloud.scheme}://models/{prefix}"


@pytest.mark.parametrize(("to", "layout"), [("hf", {"max_shard_size": "20KB"}), ("megatron", {"tp": 2, "pp": 2})])
def test_a_checkpoint_is_read_in_place(cloud, to, layout, tmp_path):
    tensors = write_llama(tmp_path / "source")
    fastconv.convert(tmp_path / "source", tmp_path / "stored", to, **layout)
    fastconv.convert(upload(cloud, tmp_path / "stored", f"runs/{to}"), tmp_path / "out", "hf")
    assert_same_tensors(read_hf(tmp_path / "out"), tensors)


def test_a_replaced_object_is_noticed(cloud, tmp_path):
    for seed in (0, 1):
        tensors = write_llama(tmp_path / "source", seed=seed)
        url = upload(cloud, tmp_path / "source", "replaced")
        for is_repeat in (False, True):
            assert fastconv.convert(url, tmp_path / "out", "hf", if_needed=True, overwrite=True).skipped == is_repeat
        assert_same_tensors(read_hf(tmp_path / "out"), tensors)


def test_what_is_missing_is_said_to_be(cloud):
    # For a bucket that is missing, fake-gcs-server gives status 500.
    for place in ["models/absent"] if cloud.scheme == "gs" else ["models/absent", "absent/model"]:
        with pytest.raises(fastconv.FastconvError, match="does not exist"):
            fastconv.load(f"{cloud.scheme}://{place}")
