"""Gives obstore the keys, region and endpoint that each cloud's own command would use.

obstore reads its own variables, and asks the platform for the machine's role. It knows nothing of profiles and logins.
"""

from __future__ import annotations

import os
import re
import shutil
from datetime import datetime, timedelta, timezone
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")
_BOTO_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_AWS_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}

_GOOGLE_OVERRIDES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN", "GOOGLE_SKIP_SIGNATURE")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"

# obstore's names for the fields of a connection string, and for the variables of the `az` command.
_AZURE_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}
_AZURE_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}
_AZURE_IDENTITY = re.compile(r"AZURE_\w*(KEY|TOKEN|TOKEN_FILE|CLIENT_ID|SKIP_SIGNATURE|EMULATOR|CREDENTIAL_TYPE)")


def s3_client(region: str | None = None, **config: Any) -> Any:
    """boto3's, for the service that obstore reads from. `config` is for botocore."""
    botocore = import_module("botocore.config")
    if _is_true("AWS_SKIP_SIGNATURE"):
        config["signature_version"] = import_module("botocore").UNSIGNED
    has_usual_endpoint = "AWS_ENDPOINT_URL" in os.environ or "AWS_ENDPOINT_URL_S3" in os.environ
    endpoint = None if has_usual_endpoint else os.environ.get("AWS_ENDPOINT")  # Only obstore knows this name.
    region = region or os.environ.get("AWS_REGION")  # Unlike the AWS command, boto3 ignores this one.
    session = import_module("boto3").Session(region_name=region)
    return session.client("s3", endpoint_url=endpoint, config=botocore.Config(**config))


def amazon(bucket: str, region: str | None) -> Settings:
    """`region` is the bucket's, if the service has named it."""
    files = [Path(os.environ.get(name, usual)).expanduser() for name, usual in _AWS_FILES.items()]
    if not any(name in os.environ for name in _BOTO_VARIABLES) and not any(map(os.path.exists, files)):
        # boto3 is slow to import, and would add nothing.
        return ({"region": region} if region else {}) | _trusting(os.environ.get("AWS_CA_BUNDLE"))
    client = s3_client(region, signature_version=import_module("botocore").UNSIGNED)
    settings: Settings = {}
    if client.meta.region_name != "aws-global":
        settings["region"] = client.meta.region_name
    if not _AMAZON.fullmatch(client.meta.endpoint_url):
        settings["endpoint"] = client.meta.endpoint_url
        if (client.meta.config.s3 or {}).get("addressing_style") == "virtual":
            settings["endpoint"] = client.meta.endpoint_url.replace("://", f"://{bucket}.", 1)
            settings["virtual_hosted_style_request"] = True
    session = import_module("botocore.session").Session()
    settings |= _trusting(session.get_config_variable("ca_bundle"))
    if not _is_true("AWS_SKIP_SIGNATURE"):
        session.set_config_variable("region", settings.get("region"))  # A role is assumed there.
        settings["credential_provider"] = partial(_aws_keys, session.get_credentials())
    return settings


def _trusting(authorities: str | None) -> Settings:
    if not authorities:
        return {}
    return {"client_options": {"root_certificate": Path(authorities).expanduser().read_bytes()}}


def _aws_keys(credentials: Any) -> Settings:
    """boto3 knows when keys expire, and renews them when it is asked. So obstore is made to ask often."""
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(timezone.utc) + timedelta(minutes=1),
    }


def google() -> Settings:
    """Google's library reads every kind of file: a key, a login, a federated identity or an impersonation."""
    login = Path(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud"), "application_default_credentials.json")
    file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or login.expanduser()
    if any(name.startswith(_GOOGLE_OVERRIDES) for name in os.environ) or not os.path.exists(file):
        return {}
    credentials, _ = import_module("google.auth").default(scopes=[_GOOGLE_SCOPE])
    return {"credential_provider": partial(_google_token, credentials)}


def _google_token(credentials: Any) -> Settings:
    credentials.refresh(import_module("google.auth.transport.requests").Request())
    expiry = credentials.expiry and credentials.expiry.replace(tzinfo=timezone.utc)
    return {"token": credentials.token, "expires_at": expiry}


def azure() -> Settings:
    if connection := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        return _azure_connection(connection)
    settings: Settings = {key: os.environ[name] for name, key in _AZURE_VARIABLES.items() if name in os.environ}
    login = Path(os.environ.get("AZURE_CONFIG_DIR", "~/.azure"), "azureProfile.json").expanduser()
    if not any(map(_AZURE_IDENTITY.fullmatch, os.environ)) and os.path.exists(login) and shutil.which("az"):
        settings["use_azure_cli"] = True
    return settings


def _azure_connection(text: str) -> Settings:
    pairs = (field.strip().partition("=") for field in text.split(";"))
    fields = {name.lower(): value for name, _, value in pairs}
    settings = {key: fields[name] for name, key in _AZURE_FIELDS.items() if name in fields}
    if "endpoint" in settings:  # One with a signature names no account, but obstore wants a name.
        settings.setdefault("account_name", "unnamed")
    else:
        suffix = fields.get("endpointsuffix", "core.windows.net")
        settings["endpoint"] = f"https://{settings['account_name']}.blob.{suffix}"
    return settings


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")
