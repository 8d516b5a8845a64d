"""Opening MLflow's pages on the store."""

from collections.abc import Sequence
from contextlib import suppress

from ropeway.conf.composer import Composer
from ropeway.conf.uris import is_server
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking import ui
from ropeway.pipelines.tracking.client import check_store
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import VIEW_TAG


def main(composer: Composer, overrides: Sequence[str], port: int | None) -> None:
    """Runs `ui`: serves MLflow's UI on the store, or prints the address of the store's own."""
    tracking = composer.tracking(overrides)
    check_store(tracking.uri)
    store = Store(tracking)
    if is_server(store.name):
        terminal.say(f"The store is a server with a UI of its own. Open {store.name}")
        return
    port = port or ui.DEFAULT_PORT
    ui.check_port(port)
    for problem in store.bring_up_to_date():
        terminal.warn(problem)
    newest = next(store.runs(), None)
    route = ui.route(newest.experiment_id) if newest else ""
    terminal.say(f"MLflow starts with {store.name}. Ctrl-C stops it.")
    terminal.say(f"Open http://{ui.HOST}:{port}/{route}")
    with suppress(UserError):  # the user has no sweep
        if view := (sweep := store.newest_sweep()).tags.get(VIEW_TAG):
            terminal.say(f"The trials of {sweep.name} are at http://{ui.HOST}:{port}/{view}")
    terminal.say('Choose "Model training" at its top left, if it shows "GenAI".')
    ui.become_server(tracking.uri, port)
