import asyncio

from omni_backend.gateway import middleware, wire


def test_a_client_that_stops_reading_has_its_work_cancelled(monkeypatch):
    monkeypatch.setattr(middleware, "STALL_SECONDS", 0.05)
    made = []

    async def parts():
        try:
            while True:
                made.append("part")
                yield b"x"
        finally:
            made.append("closed")

    async def app(scope, receive, send):
        await (await wire.streamed(parts(), "text/plain"))(scope, receive, send)

    async def stalled(message):
        if len(made) > 2:
            await asyncio.Event().wait()

    async def ask():
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request"})
        await asyncio.wait_for(
            middleware.RequestGuard(app, None, 9)(
                {"type": "http", "method": "GET", "path": "/", "headers": []}, incoming.get, stalled
            ),
            5,
        )
        assert made == ["part"] * 3 + ["closed"]

    asyncio.run(ask())
