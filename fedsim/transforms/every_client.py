"""Making sure that every client is in each sum, for methods whose result must equal that of the pooled rows."""

from fedsim.common.errors import RunError, SettingError
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import Op, Request, Send
from fedsim.core.spec import MethodSpec
from fedsim.scenario.schema import Settings
from fedsim.scenario.transforms import PrivacySettings
from fedsim.transforms.transform import BuiltIn

_ATTEMPTS = 3
_SITES_FOR_SECURE_SUM = 3
"""With two sites, each could subtract its own sums from the result."""


class EveryClient(BuiltIn):
    """Repeats a request when a reply is missing, as happens when a site restarts during secure aggregation."""

    name = "every client"
    ops = Op.TRAIN, Op.QUERY

    def __init__(self, settings: Settings, sites: int) -> None:
        self._is_left_open = not settings.privacy or settings.privacy.secure_sum is None
        self._sites = sites

    def facts(self) -> dict[str, str]:
        if not self._is_left_open:
            return {}
        if self._sites >= _SITES_FOR_SECURE_SUM:
            return {"secure aggregation": "a deployment uses it by default"}
        return {
            "secure aggregation": "so few real sites coarsen their sums or refuse, unless privacy.secure_sum is true"
        }

    def around(self, request: Request, send: Send) -> list[PartialAggregate]:
        for _ in range(_ATTEMPTS):
            total = PartialAggregate()
            for chunk in send(request):
                total.add(chunk)
            if not total.dropped:
                return [total]
        client, reason = next(iter(total.dropped.items()))
        raise RunError(
            f"round {request.round.number}: the result needs the sums of every client. Client {client}: {reason}."
        )


def require_every_client(settings: Settings, spec: MethodSpec, clients: int) -> None:
    leaving_out = {
        "clients_per_round": settings.clients_per_round != clients,
        "devices": settings.devices,
        "selection": settings.selection,
        "server": settings.server,
    }
    if key := next((key for key, is_set in leaving_out.items() if is_set), None):
        raise SettingError(key, f"{spec.name} gives the exact result of all the clients' rows. Remove it.")


def uses_secure_sum_in_deployment(settings: Settings, spec: MethodSpec, sites: int) -> bool:
    stated = settings.privacy.secure_sum if settings.privacy else None
    return spec.pools_sums and sites >= _SITES_FOR_SECURE_SUM if stated is None else stated


def resolve_secure_sum(settings: Settings, spec: MethodSpec, sites: int, is_deployed: bool) -> None:
    """Set the default of `secure_sum`. A simulation leaves it unset: its plain sums stand in for secure ones."""
    if is_deployed and uses_secure_sum_in_deployment(settings, spec, sites):
        settings.privacy = (settings.privacy or PrivacySettings()).model_copy(update={"secure_sum": True})
    elif settings.privacy and settings.privacy.secure_sum is None and (is_deployed or not spec.pools_sums):
        settings.privacy.secure_sum = False


def sees_each_site(settings: Settings, is_deployed: bool) -> bool:
    is_declined = settings.privacy is not None and settings.privacy.secure_sum is False
    return is_declined or (is_deployed and not settings.has_secure_sum)
