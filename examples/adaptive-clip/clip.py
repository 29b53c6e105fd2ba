"""A transform with both halves: each client shortens its update to a bound, which the server adapts."""

import torch

import fedsim


def norm(update: fedsim.Weights) -> float:
    return float(torch.stack([step.norm() for step in update.values()]).norm())


class AdaptiveClip(fedsim.Transform):
    ops = (fedsim.Op.TRAIN,)

    def __init__(self, bound: float = 0.5, factor: float = 2.0) -> None:
        self.bound, self.factor = bound, factor

    def around(self, request, send):
        return send(request.with_orders(self.name, lambda client: self.bound))

    def on_client(self, reply, context, state):
        # What clipping held back last time is sent now, so that nothing is lost for good.
        update = {name: step + state.get(name, 0) for name, step in context.update(reply).items()}
        share = min(1.0, context.orders / max(norm(update), 1e-12))
        state.update({name: (1 - share) * step for name, step in update.items()})
        return context.with_update(reply, {name: share * step for name, step in update.items()})

    def on_server(self, updates):
        updates.round.record(bound=self.bound)
        self.bound = self.factor * norm(updates.mean())
        return updates
