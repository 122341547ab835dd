"""This script adds whatever is newly public to tests/public_surface.txt. `make docs` runs it."""

from helpers.surface import SNAPSHOT, broken, current

if __name__ == "__main__":
    offered = current()
    if lost := broken(SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else [], offered):
        raise SystemExit("These were public, and cannot go or change:\n" + "\n".join(lost))
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(offered)))
