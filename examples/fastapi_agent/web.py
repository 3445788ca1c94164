"""The site. It has no login, so it is for your own machine."""

import json
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Header
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel
from sqlalchemy import BigInteger, Column, MetaData, String, Table, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from queuety_celery import DatabaseUnavailable, InvalidTransition, QueuetyError, WorkflowNotFound

from .agent import Question, answer, queuety

url = make_url(queuety.app.conf.queuety_url)
driver = "sqlite+aiosqlite" if url.get_backend_name() == "sqlite" else "mysql+aiomysql"
engine = create_async_engine(url.set(drivername=driver))
sessions = async_sessionmaker(engine)
questions = Table("agent_questions", MetaData(), Column("text", String(500)), Column("run_id", BigInteger))


@asynccontextmanager
async def lifespan(site):
    async with engine.begin() as db:
        await db.run_sync(questions.metadata.create_all)
    yield
    await engine.dispose()


site = FastAPI(lifespan=lifespan)


@site.exception_handler(QueuetyError)
async def explain(request, error):
    statuses = {WorkflowNotFound: 404, InvalidTransition: 409, DatabaseUnavailable: 503}
    return JSONResponse({"detail": str(error)}, statuses.get(type(error), 400))


@site.get("/")
async def page():
    return FileResponse(Path(__file__).with_name("page.html"))


@site.post("/questions")
async def ask(asked: Question):
    # The row and the run are stored together, or not at all.
    async with sessions.begin() as session:
        run_id = await queuety.aio.dispatch(answer, asked, connection=session)
        await session.execute(questions.insert().values(text=asked.question, run_id=run_id))
    return {"run_id": run_id}


@site.get("/runs/{run_id}")
async def status(run_id: int):
    run = await queuety.aio.workflow_status(run_id)
    return {"status": run.status, "gate": (run.wait_details or {}).get("gate_id")}


@site.get("/runs/{run_id}/updates")
async def updates(run_id: int, last_event_id: Annotated[str | None, Header()] = None):
    """A browser that has lost its connection sends the id of the last update that it got."""
    await queuety.aio.workflow_status(run_id)  # so that an unknown run is a 404, and not a broken stream

    async def as_events():
        async for update in queuety.aio.follow_workflow(run_id, after=last_event_id):
            yield f"id: {update.cursor}\ndata: {json.dumps({'kind': update.kind, 'text': update.text})}\n\n"

    return StreamingResponse(as_events(), media_type="text/event-stream")


class Approval(BaseModel):
    gate: str


@site.post("/runs/{run_id}/approve")
async def approve(run_id: int, approval: Approval):
    # With the gate's id, a second click cannot answer a later gate.
    await queuety.aio.approve_workflow(run_id, gate=approval.gate)
