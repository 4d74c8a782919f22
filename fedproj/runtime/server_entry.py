"""The main function of the ServerApp."""

from flwr.app import Context
from flwr.serverapp import Grid

from fedproj.imports import accelerate_imports
from fedproj.runtime.ray_recovery import enable_actor_replacement

with accelerate_imports():
    from fedproj.federation.server.main import serve_run


def run_server(grid: Grid, context: Context) -> None:
    """Run, resume or continue what the run config describes."""
    enable_actor_replacement()
    serve_run(grid, context.run_config)
