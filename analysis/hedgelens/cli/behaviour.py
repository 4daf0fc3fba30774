lazy from hedgelens.inference.behaviour.table import update_table


def behaviour() -> None:
    """After an edit to the inference code, run its fixed job and say which parts changed."""
    changes = update_table()
    if not changes:
        print("Every part is as before, so no result is stale because of the inference code.")
        return
    print("The results that use these parts are stale. All other parts are as before.")
    for part, change in changes.items():
        print(f"  {part}: {change}")
