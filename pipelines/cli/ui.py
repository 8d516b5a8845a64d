"""Opening MLflow's pages on the store."""

from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.uris import is_server
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking import ui
from ropeway.pipelines.tracking.client import check_store
from ropeway.pipelines.tracking.store import Store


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
    terminal.say('Choose "Model training" at its top left, if it shows "GenAI".')
    ui.become_server(tracking.uri, port)
