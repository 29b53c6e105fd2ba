"""Flower's SuperLink inside this process, with nothing but its Fleet routes behind the socket."""

import base64
import copy
import logging
import math
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import anyio.to_thread
import uvicorn
from flwr.app import Message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.date import now
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet import node_auth
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as Event

from fedsim.core.flower.internals import server_identity
from fedsim.deployment.transport.envelopes import PIECE_BYTES, Envelope, Keys, addressed, cut_up, put_together

_ROUTES = {
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "send-node-heartbeat", "deactivate-node"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
    )
}
_LARGEST_REQUEST = 4 * PIECE_BYTES
_HELD_SECONDS = 10.0
_LIFETIME = 365 * 24 * 3600.0
_KEEP_ALIVE_SECONDS = 24 * 3600
"""uvicorn counts from when it has buffered a response, and then discards what a slow link has yet to carry."""
_THREADS = 1000
_LANES = range(2)

_arrival: ContextVar[datetime | None] = ContextVar("arrival", default=None)
# Flower takes a signature's age once it has read the body, and on a slow link that is too late for any piece.
vars(node_auth)["now"] = lambda: _arrival.get() or now()


@dataclass
class _Post:
    """A node's one open instruction in a lane."""

    instruction: Message
    limit: float
    posted: float = field(default_factory=time.monotonic)
    is_fetched: bool = False
    reply: Message | None = None
    """Its pieces may still be on their way."""
    session: str = ""
    pieces: list[str] = field(default_factory=list)
    received: int = 0


class _State(InMemoryLinkState):
    """Flower's state, changed so that nothing waits on a timer and a node that restarts goes on at once."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(NoOpFederationManager(), InMemoryObjectStore())
        self.keys = keys
        self.changed = threading.Condition()
        self.posts: dict[tuple[int, int], _Post] = {}
        """By node and lane."""
        self.heard: dict[int, float] = {}
        self.is_closed = False
        self._sites: dict[str, int] = {}
        self.run_id = self.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        (task,) = self.task_store
        self.claim_task(task)
        self.activate_task(task)
        self.task_token_store.clear()  # the run lasts as long as this process, and needs no heartbeat

    def node_of(self, site: str) -> int:
        with self.lock:
            if site not in self._sites:
                self._sites[site] = self.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, site.encode(), 0)
                super().activate_node(self._sites[site], _LIFETIME)
            return self._sites[site]

    def get_node_id_by_public_key(self, public_key: bytes) -> int | None:
        site = self.keys().get(public_key)
        return None if site is None else self.node_of(site)

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        return True

    def deactivate_node(self, node_id: int) -> bool:
        self.heard[node_id] = -math.inf
        return True

    def acknowledge_node_heartbeat(self, node_id: int, heartbeat_interval: float) -> bool:
        """Flower's nodes ignore the answer. Ours take it for whether the work that they fetched is still wanted."""
        with self.changed:
            self.heard[node_id] = time.monotonic()
            return any(post.is_fetched and not self.is_answered(post) for post in self.posts_to(node_id))

    def get_message_ins(self, node_id: int, limit: int | None, *, run_id: int | None = None) -> list[Message]:
        """Hold the request until there is work. A node that asks for work has lost any that it was given."""

        def work() -> _Post | None:
            return next((post for post in self.posts_to(node_id) if not self.is_answered(post)), None)

        with self.changed:
            self.heard[node_id] = time.monotonic()
            self.changed.wait_for(lambda: self.is_closed or work(), _HELD_SECONDS)
            if not (post := work()) or node_id not in map(self.node_of, self.keys().values()):
                return []
            self.drop_reply(post)
            post.is_fetched = True
            return [post.instruction]

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        with self.changed:
            name, posts = message.metadata.message_id, self.posts_to(message.metadata.src_node_id)
            answered = message.metadata.reply_to_message_id
            post = next((post for post in posts if post.instruction.metadata.message_id == answered), None)
            is_flat = object_tree.object_id == name and not any(child.children for child in object_tree.children)
            if not (post and is_flat):
                self._cleanup_push_session(session_id, cleanup_messages=False)
                return False, []
            if (
                not post.reply or post.reply.metadata.message_id != name
            ):  # the same name again continues an upload that broke off
                self.drop_reply(post)
            missing = self.preregister_object_tree(object_tree, session_id)
            post.reply, post.session = message, session_id
            post.pieces = [child.object_id for child in object_tree.children]
            self.changed.notify_all()
            return True, [piece for piece in missing if piece != name]

    def store_object(self, run_id: int, session_id: str, object_id: str, object_content: bytes) -> bool:
        with self.changed:
            post = next((post for post in self.posts.values() if post.session == session_id != ""), None)
            if post is None or post.received > post.limit:
                return False
            if session := self._object_push_sessions.get(session_id):
                # An upload lasts until its reply is dropped. Flower would discard it after 180 s without a piece.
                session.expires_at = now() + timedelta(seconds=_LIFETIME)
            is_stored = super().store_object(run_id, session_id, object_id, object_content)
            post.received += len(object_content) * is_stored
            if self.is_answered(post):
                self.changed.notify_all()
            return is_stored

    def posts_to(self, node_id: int) -> list[_Post]:
        """The oldest first, so that neither lane can keep the other waiting."""
        posts = (self.posts[node_id, lane] for lane in _LANES if (node_id, lane) in self.posts)
        return sorted(posts, key=lambda post: post.posted)

    def is_answered(self, post: _Post) -> bool:
        return post.received > post.limit or bool(post.reply and all(map(self.object_store.get, post.pieces)))

    def drop_reply(self, post: _Post) -> None:
        self._cleanup_push_session(post.session, cleanup_messages=False)
        if post.reply:
            self.object_store.delete(post.reply.metadata.message_id)
        post.reply, post.session, post.pieces, post.received = None, "", [], 0


class SuperLink:
    """Each site has at most one envelope to answer. Payloads stay in memory, and only until they are taken."""

    def __init__(self, keys: Keys) -> None:
        self._state = _State(keys)
        self._lane = _LANES[0]

    def second_lane(self) -> "SuperLink":
        """The same connections, with room for one more envelope to each site."""
        second = copy.copy(self)
        second._lane = _LANES[1]
        return second

    def post(self, envelopes: Mapping[str, Envelope], reply_limit: float) -> None:
        state, known = self._state, dict[int, Any]()
        for site, envelope in envelopes.items():
            self.withdraw(site)
            content, pieces = cut_up(envelope, known)
            with server_identity(state.run_id):
                parcel = addressed(Message(content, state.node_of(site), "query", ttl=_LIFETIME), pieces)
            with state.changed:
                for name in pieces.keys() & state.object_store.preregister(state.run_id, parcel.tree):
                    state.object_store.put(name, pieces[name].deflate())
                state.posts[self._slot(site)] = _Post(parcel.message, reply_limit)
                state.changed.notify_all()

    def wait(self, sites: list[str], seconds: float) -> list[str]:
        """Wait for a reply from any of these sites, and give the sites whose reply has arrived."""
        state = self._state
        posts = {site: state.posts[self._slot(site)] for site in sites}
        with state.changed:
            return state.changed.wait_for(lambda: [site for site in sites if state.is_answered(posts[site])], seconds)

    def take(self, site: str) -> Envelope:
        """A reply that `wait` has named. Raises ValueError for one that cannot be read."""
        state = self._state
        with state.changed:
            post = state.posts[self._slot(site)]
            reply, is_too_large = post.reply, post.received > post.limit
            pieces = {piece: state.object_store.get(piece) or b"" for piece in post.pieces}
            self.withdraw(site)
        if is_too_large or not reply:
            raise ValueError(f"it is larger than the limit of {post.limit:,.0f} bytes")
        return put_together(reply, pieces, post.limit)

    def withdraw(self, site: str) -> None:
        with self._state.changed:
            if post := self._state.posts.pop(self._slot(site), None):
                self._state.drop_reply(post)
                self._state.object_store.delete(post.instruction.metadata.message_id)

    def silence(self, site: str) -> float | None:
        """The seconds since a site was last heard: infinite if it has left or is revoked, and None if it never was."""
        if site not in self._state.keys().values():
            return math.inf
        heard = self._state.heard.get(self._state.node_of(site))
        return None if heard is None else time.monotonic() - heard

    def is_working(self, site: str) -> bool:
        post = self._state.posts.get(self._slot(site))
        return bool(post and post.is_fetched)

    def _slot(self, site: str) -> tuple[int, int]:
        return self._state.node_of(site), self._lane

    @property
    def pieces_held(self) -> int:
        return len(self._state.object_store)

    @contextmanager
    def serving(self, listener: socket.socket, certificate: Path, key: Path) -> Iterator[None]:
        app, state = create_app(), self._state
        app.state.linkstate_factory = SimpleNamespace(state=lambda: state)
        app.state.enable_supernode_auth = True
        config = uvicorn.Config(
            _Gate(app, state),
            ssl_certfile=certificate,
            ssl_keyfile=key,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        with _quiet("flwr", "uvicorn", "asyncio"):
            thread.start()
            try:
                yield
            finally:
                with state.changed:
                    state.is_closed = True
                    state.changed.notify_all()
                server.should_exit = True
                thread.join(5)


class _Gate:
    """Flower's Control and Runtime routes ask for no key, so no request reaches them."""

    def __init__(self, app: ASGIApp, state: _State) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS  # each idle site holds one
        if status := self._refusal(scope):
            await Response(status_code=status)(scope, receive, send)
            return
        _arrival.set(now())
        is_upload = scope["path"].startswith("/v1/fleet/push-")
        await self._app(scope, self._noting_parts(scope, receive) if is_upload else receive, send)

    def _noting_parts(self, scope: Scope, receive: Receive) -> Receive:
        """Each part of a long body counts as a heartbeat, because an upload can crowd the heartbeats out."""
        sender = cache(lambda: self._signer(scope))

        async def receive_part() -> Event:
            event = await receive()
            if event.get("more_body") and (node := sender()) is not None:
                self._state.heard[node] = time.monotonic()
            return event

        return receive_part

    def _signer(self, scope: Scope) -> int | None:
        """The node that signed the headers, by Flower's check. That reads the body, so an activation stands in."""
        key = _claimed_key(scope)
        stand_in = {"protobuf_request": ActivateNodeRequest(public_key=key)}
        try:
            node_auth.authenticate_node(Request({**scope, "state": stand_in}))
        except HTTPException:
            return None
        return self._state.get_node_id_by_public_key(key)

    def _refusal(self, scope: Scope) -> int | None:
        headers = Headers(scope=scope)
        if scope["method"] != "POST" or scope["path"] not in _ROUTES:
            return 404
        try:
            if self._state.keys().get(_claimed_key(scope)) is None:
                return 403
            is_bounded = "transfer-encoding" not in headers and int(headers["content-length"]) <= _LARGEST_REQUEST
        except (ValueError, KeyError):
            return 400
        return None if is_bounded else 413


def _claimed_key(scope: Scope) -> bytes:
    return base64.b64decode(Headers(scope=scope).get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))


@contextmanager
def _quiet(*names: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
