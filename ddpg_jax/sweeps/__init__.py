"""The host loop of a sweep: working out what is left to do, training it, and recording it.

From a call of `sweep` to a row of results:

1. A `Plan` lists the members: configurations times environments times seeds.
2. `grouped` sorts them into `Group`s, each of which shares a compiled program.
3. `Work` cuts the unfinished members of each group into `Job`s that fit the hardware.
4. The `Engine` trains each job as a `Wave`, and emits `events` as it goes.
5. The `Recorder` handles those events, and commits finished members as rows of results.

A `Sweeper` holds the run folder and drives these steps. A search calls it several times.
"""
