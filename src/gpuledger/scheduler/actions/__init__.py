"""The steps of a pass. Each module has a function `run(cycle)`, and `scheduler.decide` lists them in order."""
