"""The ServerApp. It runs the strategy that the run config names."""

from flwr.serverapp import ServerApp

from fedproj.runtime.server_entry import run_server

app = ServerApp()
app.main()(run_server)
