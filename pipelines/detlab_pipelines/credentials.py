"""Removal of credentials from text that is displayed or stored."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import quote, unquote

STORAGE_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")
# The query options of pyarrow's file systems that hold no secret. Without them, a recorded URI could not be opened.
CONNECTION_OPTIONS = {
    *("region", "scheme", "endpoint_override", "allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open"),
    *("tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates", "smart_defaults"),
    *("location", "project_id", "retry_limit_seconds"),
    *("blob_storage_authority", "dfs_storage_authority", "enable_tls", "credential_kind", "background_writes"),
    *("replication", "buffer_size", "default_block_size", "kerb_ticket", "user"),
}
MIN_SECRET_LENGTH = 8  # a shorter secret is hidden only within its URI, since elsewhere it would match ordinary words

_URI_IN_TEXT = re.compile(r"""(?<![A-Za-z0-9+])[A-Za-z][A-Za-z0-9+_]*://\S*[^\s.,:;?)\]'"`]""")
_HOST = re.compile(r"(\[[^\]]*\]|[\w.%~-]*)(:\d+)?(?=$|[/#?])")
_EVIDENT_HOST = re.compile(r"((localhost|\[[^\]]*\]|[\w-]+(\.[\w-]+)+)(:\d+)?)?/")
_SERVICE_VARIABLE = re.compile(r"(?i)(MLFLOW|DETLAB|RAY|AWS|AZURE|DATABRICKS|HF)_.*|.*_PROXY")
_SECRET_VARIABLE = re.compile(r".*_(PASSWORD|TOKEN|SECRET|SECRET_ACCESS_KEY)")
_SECRET_OPTION_NAME = re.compile(r"(?i)key|token|secret|pass|pwd|sig|auth|cred")


@dataclass(frozen=True)
class Uri:
    """A URI as users write it. Unlike in RFC 3986, its user information may contain any unescaped character."""

    scheme: str
    user_info: str  # "user:password", a token, or empty
    location: str  # the host and the path
    options: tuple[str, ...]  # "name=value"

    @classmethod
    def parse(cls, text: str) -> Self:
        scheme, _, rest = text.partition("://")
        is_storage = scheme.lower() in STORAGE_SCHEMES
        # The query starts at the first delimiter that follows a valid host. An earlier one is part of the password.
        delimiters = re.finditer(r"\?(?![^=]*@)" if is_storage else r"\?(?![^=]*@)|;(?=[\w ]+=)", rest)
        for query_start in [*(match.start() for match in delimiters), len(rest)]:
            user_info, location = _split_user_info(scheme.lower(), rest[:query_start])
            if _HOST.match(location):
                break
        location, _, query = f"{location}?{rest[query_start + 1 :]}".partition("?")
        return cls(scheme, user_info, location, tuple(filter(None, query.split("&"))))

    def __str__(self) -> str:
        """Return the URI with its credentials. The user information is percent-encoded, so any parser reads it."""
        user_info = ":".join(quote(unquote(part), safe="") for part in self.user_info.split(":", 1))
        query = f"?{'&'.join(self.options)}" if self.options else ""
        return f"{self.scheme}://{user_info}{'@' if user_info else ''}{self.location}{query}"

    @property
    def secret_options(self) -> tuple[str, ...]:
        return tuple(option for option in self.options if not self._is_connection_option(option))

    def _is_connection_option(self, option: str) -> bool:
        name, _, value = option.partition("=")
        return self.scheme.lower() in STORAGE_SCHEMES and name in CONNECTION_OPTIONS and "@" not in unquote(value)

    def without_credentials(self) -> Self:
        """Return the URI without user information and query, except for what addresses a storage."""
        is_container = self.scheme.lower().startswith("abfs") and ".dfs." in self.location.partition("/")[0]
        is_anonymous = self.scheme.lower() in ("gs", "gcs") and self.user_info == "anonymous"
        user_info = self.user_info.partition(":")[0] if is_container or is_anonymous else ""
        return replace(self, user_info=user_info, options=tuple(filter(self._is_connection_option, self.options)))

    def with_credentials(self, source: Uri) -> Self:
        return replace(self, user_info=source.user_info, options=(*self.options, *source.secret_options))


def _split_user_info(scheme: str, text: str) -> tuple[str, str]:
    """Split `text`, a URI without scheme and query, at the @ that ends its user information."""
    first_segment = text.partition("/")[0]
    if scheme not in STORAGE_SCHEMES:
        end = -1 if _EVIDENT_HOST.match(text) else text.rfind("@")
    elif "@" in first_segment or ":" not in first_segment or scheme in ("hdfs", "viewfs"):
        end = first_segment.rfind("@")  # an object's key may contain @
    else:  # a bucket has no port, so this is a secret key with a slash
        end = match.start() if (match := re.search(r"@[^@/]*(/|$)", text)) else -1
    return text[: max(end, 0)], text[end + 1 :]


_registered_uris: set[str] = set()


def register_credentials(uri: str) -> None:
    """Make `strip_credentials` recognize the secrets of `uri` outside a URI too, as another library may print them."""
    _registered_uris.add(uri)


def strip_credentials(text: str) -> str:
    """Return `text`, a URI or any message, without the user information and the query of its URIs.

    The credentials in the environment, on the command line and from `register_credentials` are removed wherever they
    occur: an exception may quote only a part of a URI, and a password may contain a space.
    """
    variables = {name: os.environ[name] for name in list(os.environ) if _SERVICE_VARIABLE.fullmatch(name)}
    secrets = {value.strip() for name, value in variables.items() if _SECRET_VARIABLE.fullmatch(name)}
    for source in (*variables.values(), *sys.argv, *_registered_uris):
        if match := re.search(r"(?s)\w+://.*", source):
            uri = Uri.parse(match[0])
            text = _strip_known_uri(text, match[0], uri)
            secrets |= _list_secrets(uri)
    text = _URI_IN_TEXT.sub(_strip_matched_uri, text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH and secret in text:
            text = re.sub(rf"(?<![\w/-]){re.escape(secret)}(?![\w/-])", "***", text)
    return text


def strip_config_credentials(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat `config` without credentials in its URIs, which release 0.1.0 stored for `init`."""
    return {
        key: strip_credentials(value) if isinstance(value, str) and "://" in value else value
        for key, value in config.items()
    }


def _strip_known_uri(text: str, source: str, uri: Uri) -> str:
    if (public := uri.without_credentials()) == uri:
        return text
    text = text.replace(source, str(public))
    if not public.user_info:
        text = text.replace(f"://{uri.user_info}@", "://")
    for option in reversed(uri.secret_options):  # HTTP clients print the path and the query without the host
        for spelling in _list_spellings(option):
            text = re.sub(rf"(?<=\?){re.escape(spelling)}&|[?&;]{re.escape(spelling)}", "", text)
    return text


def _strip_matched_uri(match: re.Match[str]) -> str:
    uri = Uri.parse(match[0])
    public = uri.without_credentials()
    public = replace(public, location=_URI_IN_TEXT.sub(_strip_matched_uri, public.location))  # a comma-separated list
    return match[0] if public == uri else str(public)


def _list_secrets(uri: Uri) -> set[str]:
    options = [option.partition("=") for option in uri.secret_options]
    secrets = [value for name, _, value in options if _SECRET_OPTION_NAME.search(name)]
    if uri.user_info != uri.without_credentials().user_info:
        user, _, password = uri.user_info.partition(":")
        secrets.append(password or user)
    return {spelling for secret in secrets for spelling in _list_spellings(secret)}


def _list_spellings(text: str) -> set[str]:
    """Return `text` as written, decoded, and percent-encoded as by an HTTP client or by `Uri`."""
    return {text, unquote(text), quote(text, safe="!#$%&'()*+,/:;=?@[]~"), quote(unquote(text), safe="")}
