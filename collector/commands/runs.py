from typing import Any

from collector.commands.terminal import DirOption, JsonOption, print_json, print_table, records, say, size


def runs(dir: DirOption = None, json: JsonOption = False) -> None:
    """List the runs, oldest first."""
    import pandas as pd

    from analysis import catalog

    found = catalog.list_runs(dir)
    if json:
        print_json(records(found))
        return
    if found.empty:
        say(f"no runs in {' or '.join(map(str, catalog.stores(dir)))}")
    for store, rows in found.fillna({"name": ""}).groupby("dir", sort=False):
        say(f"runs in {store}")
        print_table(
            ["run", "name", "state", "outcome", "started", "steps", "ranks", "size"],
            (
                [
                    *(row["id"], row["name"], row["state"], row["outcome"]),
                    "" if pd.isna(row["start"]) else _local_time(row["start"]),
                    *(f"{row['steps']:,}", str(row["ranks"]), size(row["size_bytes"])),
                ]
                for row in rows.to_dict("records")
            ),
            left=["run", "name", "state", "outcome", "started"],
        )


def _local_time(start: Any) -> str:
    return f"{start.floor('s').to_pydatetime().astimezone():%Y-%m-%d %H:%M}"
