"""The `generation.endpoint` section: where the HTTP endpoint listens, and how much it accepts."""

from pydantic import Field, PositiveFloat

from nemo_rl.config.schema.base import Section


class EndpointConfig(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that the endpoint listens on. `0.0.0.0` opens it to other machines, over plain HTTP."""
    port: int = Field(default=0, ge=0, le=65535)
    """The port. 0 takes a free one."""
    advertised_host: str | None = Field(default=None, pattern=r"^[\w.:-]+$")
    """The host in the `base_url` that agents get. By default `host`, or this machine's name if that is `0.0.0.0`."""
    max_request_mb: PositiveFloat = 32
    """The largest request, in MiB. A larger one is refused with status 413."""
    max_stored_mb: PositiveFloat = 256
    """MiB of conversations that one key keeps for `previous_response_id`. The least recently used are dropped first."""
