"""Keys, regions and endpoints are found as each cloud's own command finds them. Every endpoint is on this machine."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import pytest
from werkzeug import Response

import fastconv
from fastconv.io.remote import credentials
from tests.support.checkpoints import DATA
from tests.support.servers import KEY, S3, SECRET

EXPIRED = "<Error><Code>ExpiredToken</Code></Error>"


@pytest.fixture
def url(s3):
    return s3.upload(DATA / "llama-meta1/hf", "profiled")


@pytest.fixture
def profile(s3, url, monkeypatch, tmp_path):
    """Writes a config file, which is then all that names the endpoint and the keys."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL", "ENDPOINT_URL_S3"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def write(*lines, title="default"):
        (tmp_path / "config").write_text("\n".join([f"[{title}]", f"endpoint_url={s3.url}", *lines]))

    return write


def signers(s3, url):
    """The key and the region of each request."""
    seen = set()
    s3.fault = lambda request: seen.add(tuple(request.authorization.parameters["Credential"].split("/")[:3:2]))
    fastconv.plan(url, "hf")
    return seen


def test_a_profile_gives_the_endpoint_and_the_keys_and_variables_overrule_it(s3, url, profile, monkeypatch):
    lines = "region=us-west-2", "aws_access_key_id=own", "aws_secret_access_key=secret"
    profile(*lines)
    assert signers(s3, url) == {("own", "us-west-2")}
    profile(*lines, title="profile work")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert signers(s3, url) == {("own", "eu-west-1")}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert signers(s3, url) == {(KEY, "eu-west-1")}


def test_keys_that_expire_are_renewed(s3, url, profile, tmp_path):
    def issue(token):
        expiry = (datetime.now(timezone.utc) + timedelta(hours=1)).isoformat()
        keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "SessionToken": token, "Expiration": expiry}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))

    def expire_at_the_weights(request):
        if request.path.endswith(".safetensors") and request.headers["x-amz-security-token"] == "first":
            issue("second")
            return Response(EXPIRED, 400)

    issue("first")
    profile(f"credential_process=cat {tmp_path / 'keys'}")
    s3.fault = expire_at_the_weights
    assert fastconv.load(url).keys() == fastconv.load(DATA / "llama-meta1/hf").keys()


def test_keys_that_cannot_be_renewed_are_named_as_the_cause(s3, url, profile):
    s3.fault = lambda request: Response(EXPIRED, 400)
    for line in ("aws_access_key_id=old\naws_secret_access_key=old", f"credential_process={sys.executable} -S -c 1/0"):
        profile(line)
        with pytest.raises(fastconv.FastconvError, match="AWS_PROFILE") as caught:
            fastconv.plan(url, "hf")
        assert caught.value.exit_status == 2


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_profiles_certificate_authority_is_trusted(profile, url, monkeypatch, tmp_path):
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
    )
    names = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{request} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    keys = f"aws_access_key_id={KEY}", f"aws_secret_access_key={SECRET}"
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with S3().running(tls) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.url)
        profile(*keys)
        with pytest.raises(fastconv.FastconvError, match="unreachable"):
            fastconv.plan(url, "hf")
        profile(*keys, f"ca_bundle={tmp_path / 'cert'}")
        assert fastconv.convert(url, f"{url}-copy", "hf").family == "llama"
        for name, value in (secure.environment() | {"AWS_CA_BUNDLE": str(tmp_path / "cert")}).items():
            monkeypatch.setenv(name, value)
        assert fastconv.plan(url, "hf").family == "llama"


def test_a_bucket_in_another_region_is_found(s3, url):
    def only_in_ireland(request):
        if "/eu-west-1/" not in request.headers["Authorization"]:
            return Response("<Error><Code>PermanentRedirect</Code></Error>", 301, {"x-amz-bucket-region": "eu-west-1"})
        return Response(headers={"x-amz-bucket-region": "eu-west-1"}) if request.method == "HEAD" else None

    s3.fault = only_in_ireland
    assert fastconv.plan(url, "hf").family == "llama"


@pytest.fixture
def only(monkeypatch, tmp_path):
    """Sets variables, and leaves no others of Google's or Azure's."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_", "CLOUDSDK_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


def test_a_federated_google_identity_is_exchanged_for_a_token(s3, url, only, tmp_path):
    """Google's XML interface lists and reads as S3's does."""
    pytest.importorskip("google.auth")
    (tmp_path / "subject").write_text("pod")
    identity = {"type": "external_account", "audience": "test", "token_url": f"{s3.url}/token"}
    identity |= {"subject_token_type": "jwt", "credential_source": {"file": str(tmp_path / "subject")}}
    (tmp_path / "identity.json").write_text(json.dumps(identity))
    only(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "identity.json", GOOGLE_BASE_URL=s3.url, NO_GCE_CHECK="true")
    only(GCE_METADATA_HOST=s3.url.removeprefix("http://"), GOOGLE_CLOUD_PROJECT="test")

    def as_google(request):
        if request.path == "/token":
            return Response(json.dumps({"access_token": "granted", "expires_in": 3600}))
        return None if request.headers.get("Authorization") == "Bearer granted" else 401

    s3.fault = as_google
    assert fastconv.plan(url.replace("s3:", "gs:"), "hf").family == "llama"


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        ({"AZURE_STORAGE_ACCOUNT": "a", "AZURE_STORAGE_KEY": "k=="}, {"account_name": "a", "account_key": "k=="}),
        (
            {"AZURE_STORAGE_CONNECTION_STRING": "AccountName=a;AccountKey=k==;EndpointSuffix=example.invalid"},
            {"account_name": "a", "account_key": "k==", "endpoint": "https://a.blob.example.invalid"},
        ),
        ({"AZURE_STORAGE_ACCOUNT": "a"}, {"account_name": "a", "use_azure_cli": True}),
    ],
)
def test_the_settings_of_azures_command_are_taken(variables, settings, only, tmp_path):
    (tmp_path / "azureProfile.json").touch()
    (tmp_path / "az").touch(0o755)
    only(AZURE_CONFIG_DIR=tmp_path, PATH=tmp_path, **variables)
    assert credentials.azure() == settings
