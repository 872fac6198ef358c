"""Puts a run behind HTTP. FastAPI and uvicorn load on first use."""

from glassrun._serving.serve.server import serve

__all__ = ["serve"]
