"""A SuperNode's connection to a SuperLink: Flower's client, signatures and transfer of objects.

The loop of the `flower-supernode` program is left out, because it fetches code from the server and runs it.
"""

import math
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim.deployment.transport.envelopes import Envelope, Parcel, addressed, cut_up, put_together

FAST_SECONDS, SLOW_SECONDS = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
"""How far a node's clock may be from the server's."""
_AT_ONCE = 4
_LARGE_BYTES = 32 * 1024
"""The time that a smaller request takes says more of the link's latency than of its speed."""


class _UploadTimeouts:
    """Extends a large request's timeouts by the time that this link needs for it.

    A proxy or the system's buffers can take a request at once, so a slow upload looks like a silent server.
    """

    def __init__(self) -> None:
        self._seconds_per_byte = 0.0

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        if (size := len(context.request.content)) < _LARGE_BYTES:
            return call_next(context)
        timeouts, started = context.request.extensions["timeout"], time.monotonic()
        for phase in ("write", "read"):
            timeouts[phase] += size * self._seconds_per_byte
        try:
            response = call_next(context)
        except (httpx.WriteTimeout, httpx.ReadTimeout):
            self._seconds_per_byte = max(self._seconds_per_byte, 2 * timeouts["read"] / size)
            raise
        # This request may have had the link to itself, and the next may have to share it.
        self._seconds_per_byte = 2 * _AT_ONCE * (time.monotonic() - started) / size
        return response


class SuperNode:
    """Each method raises httpx's errors, and goes on where it broke off when it is called again."""

    def __init__(self, address: str, trust: ssl.SSLContext, key: EllipticCurvePrivateKey, is_direct: bool) -> None:
        self._public_key = public_key_to_bytes(key.public_key())
        signing = NodeAuthHttpInterceptor(key, key.public_key())
        self._fleet = FleetHttpClient(f"https://{address}", interceptors=[signing, _UploadTimeouts()], verify=trust)
        self._fleet.close()
        self._fleet._client = httpx.Client(verify=trust, timeout=httpx.Timeout(60, connect=10), trust_env=not is_direct)
        self._node = Node()
        self._pieces: dict[str, bytes] = {}
        self._threads = ThreadPoolExecutor(_AT_ONCE)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._node.node_id:  # so that a quorum does not wait for it
            self._fleet._client.timeout = httpx.Timeout(2)
            with suppress(httpx.HTTPError):
                self._fleet.DeactivateNode(DeactivateNodeRequest(node_id=self._node.node_id))
        self._fleet.close()

    def activate(self) -> None:
        request = ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        self._node = Node(node_id=self._fleet.ActivateNode(request).node_id)

    def beat(self) -> bool:
        """Whether the server still waits for a reply to what it last gave."""
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        return bool(self._fleet.SendNodeHeartbeat(request).success)

    def receive(self) -> tuple[Message, Envelope] | None:
        """The next envelope, if one comes soon. Pieces that the last one had, such as the model, are not fetched."""
        response = self._fleet.PullMessages(PullMessagesRequest(node=self._node))
        if not response.messages_list:
            return None
        message = message_from_proto(response.messages_list[0])
        names = [child.object_id for child in response.message_object_trees[0].children]
        pieces = {name: self._pieces[name] for name in names if name in self._pieces}
        if names:  # a short message between two rounds should not cost the model
            self._pieces = pieces

        def fetch(name: str) -> bool:
            request = PullObjectRequest(node=self._node, run_id=message.metadata.run_id, object_id=name)
            if content := self._fleet.PullObject(request).object_content:
                pieces[name] = content
            return bool(content)

        if not self._transfer(fetch, [name for name in names if name not in pieces]):
            return None  # the server has withdrawn it
        return message, put_together(message, pieces, math.inf)

    def wrap(self, reply: Envelope, instruction: Message) -> Parcel:
        content, pieces = cut_up(reply, {})
        return addressed(Message(content, reply_to=instruction), pieces)

    def send(self, parcel: Parcel) -> bool:
        """Whether the server has the whole reply, or wants no more of it."""
        envelope = message_to_proto(parcel.message)
        response = self._fleet.PushMessages(
            PushMessagesRequest(node=self._node, messages_list=[envelope], message_object_trees=[parcel.tree])
        )

        def push(name: str) -> bool:
            request = PushObjectRequest(
                node=self._node,
                run_id=parcel.message.metadata.run_id,
                session_id=response.session_id,
                object_id=name,
                object_content=parcel.pieces[name].deflate(),
            )
            return bool(self._fleet.PushObject(request).stored)

        return self._transfer(push, dict.fromkeys(response.objects_to_push))

    def _transfer(self, move: Callable[[str], bool], names: Iterable[str]) -> bool:
        """Whether every piece was moved. After a failure, those under way finish before another attempt can begin.

        A new attempt opens a new session, and the server would refuse them after all the time that they took.
        """
        has_failed = threading.Event()

        def attempt(name: str) -> bool:
            is_moved = False
            try:
                is_moved = not has_failed.is_set() and move(name)
            finally:
                if not is_moved:
                    has_failed.set()
            return is_moved

        attempts = [self._threads.submit(attempt, name) for name in names]
        wait(attempts)
        moved = [each.result() for each in attempts]  # not lazily, or a piece that was skipped could hide an error
        return all(moved)
