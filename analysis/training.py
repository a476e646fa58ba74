"""Counts a run in updates, as a training loop's own log does, and tells its kinds of step apart."""

import pandas as pd

from analysis.source import Source

# `series` tells apart the losses of optimizers that take turns, as a GAN's do. Optimizers that only follow one another,
# as in two stages of fine-tuning, make one series. A GradScaler that has lowered its scale has skipped an update, which
# the loop has counted all the same. In a run without any update, each training step counts as one.
NUMBERED_STEPS = """(
    WITH marked AS (
        SELECT step, rank, loss, duration_ns, train_step,
            coalesce(kind::VARCHAR, if(train_step IS NULL, 'evaluation', 'training')) AS step_kind,
            step_kind = 'training' AS is_training,
            coalesce(lead(loss_scale IGNORE NULLS) OVER in_order < loss_scale, false) AS is_skipped,
            train_step IS NOT NULL AND coalesce(
                updates > lag(updates, 1, 0) OVER in_order OR max(updates) OVER (PARTITION BY rank) = 0 OR is_skipped,
                false
            ) AS ends_update,
            split_part(trains::VARCHAR, ', ', 1) AS own, lag(own IGNORE NULLS) OVER in_order AS earlier,
            coalesce(own, lead(own IGNORE NULLS) OVER in_order, earlier) AS name
        FROM (SELECT * REPLACE (loss_scale::DOUBLE AS loss_scale) FROM steps)
        WINDOW in_order AS (PARTITION BY rank ORDER BY step)
    ), turns AS (
        SELECT rank, count(*) FILTER (own != earlier) >= greatest(count(DISTINCT own), 2) AS takes_turns
        FROM marked GROUP BY rank
    ), counted AS (
        SELECT *, if(takes_turns, name, '') AS series,
            sum(ends_update::INT) OVER (PARTITION BY rank, if(takes_turns, name, '') ORDER BY step)::BIGINT AS done
        FROM marked JOIN turns USING (rank)
    )
    SELECT step, rank, loss, duration_ns, train_step, step_kind AS kind, ends_update, is_skipped, series,
        name AS trains,
        if(is_training, done + (NOT ends_update)::INT, max(done) OVER (PARTITION BY rank ORDER BY step)) AS "update"
    FROM counted
)"""
"""SQL for each step with the number of its update, counted from 1. A step that does not train has that of the last."""

LOSSES = f"""(
    SELECT max(step) AS step, rank, "update", series, arg_max(trains, step) AS trains, sum(loss) AS loss,
        count(train_step) AS micro_batches
    FROM {NUMBERED_STEPS} WHERE kind = 'training' GROUP BY rank, series, "update" HAVING bool_or(ends_update)
)"""
"""SQL for each update, with its last step and the sum of its steps' losses."""


def summary(source: Source) -> pd.DataFrame:
    """A row for each series of losses, with its first and last values. Those of several ranks are averaged."""
    query = f"""
        WITH by_update AS (
            SELECT series, "update", avg(loss) AS loss, max(micro_batches) AS micro_batches, min(step) AS step
            FROM {LOSSES} GROUP BY ALL
        )
        SELECT nullif(series, '') AS trains, max("update") AS updates,
            quantile_disc(micro_batches, 0.75) AS micro_batches,  -- the usual: a last or a failed update may differ
            arg_min(loss, "update") AS first_loss, arg_max(loss, "update") AS last_loss
        FROM by_update GROUP BY series ORDER BY min(step)
    """
    return source.sql(query)


def skipped_updates(source: Source) -> int:
    """How many updates a GradScaler has skipped, on the rank with the most."""
    query = f"SELECT count(*) AS count FROM {NUMBERED_STEPS} WHERE is_skipped GROUP BY rank"
    return int(max(source.sql(query)["count"], default=0))


def kinds(source: Source) -> pd.DataFrame:
    """How many steps of each kind there are, and their median time. Training comes first."""
    query = f"""
        SELECT kind, count(DISTINCT step) AS steps, median(duration_ns) AS median_ns FROM {NUMBERED_STEPS}
        GROUP BY kind ORDER BY kind != 'training', kind
    """
    return source.sql(query)


def last_scalars(source: Source) -> pd.DataFrame:
    """The first and the last value of each scalar, on the lowest rank that has it."""
    query = """
        SELECT name, count(*) AS count, arg_min(value, (step, time_ns)) AS first,
            arg_max(value, (step, time_ns)) AS last, max(step) AS step
        FROM (FROM scalars QUALIFY rank = min(rank) OVER (PARTITION BY name))
        WHERE NOT starts_with(name, 'bytes/') GROUP BY name ORDER BY name
    """
    return source.sql(query)


def with_update(source: Source, rows: pd.DataFrame) -> pd.DataFrame:
    """Adds the column `update` to rows that have a step and a rank."""
    numbers = source.sql(f'SELECT step, rank, "update" FROM {NUMBERED_STEPS}').drop_duplicates(["step", "rank"])
    types = dict(step=rows["step"].dtype, rank=rows["rank"].dtype, update="Int64")
    return rows.merge(numbers.astype(types), how="left", on=["step", "rank"])
