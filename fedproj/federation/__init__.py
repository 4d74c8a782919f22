"""The plug-in API, and the server and site code that runs plug-ins over Flower."""
