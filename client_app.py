"""The ClientApp. It runs the client that each request names, on this site's data."""

from flwr.clientapp import ClientApp

from fedproj.runtime.worker_proxy import register_handlers

app = ClientApp()
register_handlers(app)
