"""The tracker's side of a worker's connection and of a client's, and the bytes between them."""

from __future__ import annotations

from contextlib import suppress

from bevel.devices.leased import messages
from bevel.devices.leased.channel import Channel, Item, Lost, race
from bevel.farm.metrics import Metrics
from bevel.farm.scheduler import Refusal, Scheduler, dismiss
from bevel.farm.state import Claim, Offered


class Relays:
    def __init__(self, scheduler: Scheduler, metrics: Metrics) -> None:
        self._scheduler, self._metrics = scheduler, metrics
        self._by_channel: dict[Channel, tuple[str, Claim | Offered | None]] = {}

    def cut_off(self, name: str) -> None:
        """Ends all that was begun with the token of that name."""
        for channel, (owner, subject) in list(self._by_channel.items()):
            if owner != name:
                continue
            if isinstance(subject, Claim):
                self._scheduler.end(subject, "revoked", "its token was revoked.")
            elif subject and subject.channel is channel:
                self._scheduler.lose(subject, "had its token revoked")
            else:
                channel.abort()
            self._by_channel.pop(channel)
        self._scheduler.forget_holder(name)

    def close(self) -> None:
        for channel in self._by_channel:
            channel.abort()
        self._by_channel.clear()

    async def attend_client(self, channel: Channel, holder: str) -> None:
        ask = await self._first(channel, holder)
        if not isinstance(ask, messages.Ask):
            return
        claim = self._scheduler.ask(ask, holder, channel)
        self._by_channel[channel] = holder, claim
        try:
            await race(self._hear_client(claim), channel.beat())
            self._scheduler.end(claim, "released")
        except Lost as lost:
            if channel in self._by_channel:
                cause = "It was killed or suspended, or the network has failed."
                self._scheduler.end(claim, "holder lost", f"its client {lost}. {cause}")
        finally:
            self._by_channel.pop(channel, None)
            self._scheduler.end(claim, "holder lost")

    async def attend_worker(self, channel: Channel, worker: str) -> None:
        offer = await self._first(channel, worker)
        if not isinstance(offer, messages.DeviceOffer):
            return
        try:
            device = self._scheduler.join(offer, worker, channel)
        except Refusal as refusal:
            await _refuse(channel, str(refusal))
            return
        self._by_channel[channel], how = (worker, device), "was cut off"
        try:
            await channel.send(messages.Welcome())
            await race(self._hear_worker(device, channel), channel.beat())
        except Lost as lost:
            how = str(lost)
        finally:
            if self._by_channel.pop(channel, None) and device.channel is channel:
                self._scheduler.lose(device, how)

    async def _first(self, channel: Channel, name: str) -> Item | None:
        """None also if its token was revoked meanwhile."""
        self._by_channel[channel] = name, None
        try:
            item = await channel.receive()
            return item if channel in self._by_channel else None
        except Lost as lost:
            await _refuse(channel, f"this side {lost}.")
            return None
        finally:
            self._by_channel.pop(channel, None)

    async def _hear_client(self, claim: Claim) -> None:
        """It reads on after the lease, or a client that is still sending would never hear why."""
        while not isinstance(item := await claim.channel.receive(), messages.Leave):
            is_for_worker = isinstance(
                item, bytes | messages.Start | messages.Stop | messages.Flash
            )
            if is_for_worker and claim.began is not None and claim.device and claim.device.channel:
                self._metrics.to_devices.inc(len(item) if isinstance(item, bytes) else 0)
                await claim.device.channel.send(item)

    async def _hear_worker(self, device: Offered, channel: Channel) -> None:
        while True:
            item = await channel.receive()
            if device.channel is not channel:
                return
            if isinstance(item, messages.Leave):
                self._scheduler.forget(device)
            elif isinstance(item, messages.DeviceFailure):
                self._scheduler.fail(device, item.text)
            elif isinstance(item, messages.Ready):
                self._scheduler.ready(device, item)
            elif isinstance(item, messages.Clearing):
                if device.claim and device.claim.began is None:
                    device.claim.stop_timer()  # The worker has its own limits for that.
            elif device.claim and isinstance(item, bytes | messages.Started | messages.Stopped):
                await self._pass_to_client(device, device.claim, item)

    async def _pass_to_client(self, device: Offered, claim: Claim, item: Item) -> None:
        if claim.began is None:
            if not isinstance(item, messages.Started):
                return
            await claim.channel.send(self._scheduler.confirm(claim))
        if isinstance(item, messages.Stopped) and item.cut:
            self._scheduler.blame(device, item.cut)
        self._metrics.to_clients.inc(len(item) if isinstance(item, bytes) else 0)
        await claim.channel.send(item)


async def _refuse(channel: Channel, text: str) -> None:
    dismiss(channel, "refused", text)
    with suppress(Lost):
        while True:
            await channel.receive()
