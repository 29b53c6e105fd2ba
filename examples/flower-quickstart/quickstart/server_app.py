"""The ServerApp, for `flwr run`. fedsim takes its place."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from quickstart.task import Net

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = ConfigRecord({"lr": context.run_config["learning-rate"]})
    FedAvg().start(grid, ArrayRecord(Net().state_dict()), context.run_config["num-server-rounds"], train_config=config)
