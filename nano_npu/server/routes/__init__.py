"""A file for each family of routes. Each has `add_routes(app, service)`, and is listed in `app.py`."""
