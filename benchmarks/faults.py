"""Kills commands with -9 at seeded random moments, and checks that nothing is lost or repeated."""

import argparse
import random
import sys

import killed_release
import killed_training

SUBJECTS = {"release": (killed_release, 100), "training": (killed_training, 50)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", nargs="?", choices=SUBJECTS, default="release")
    parser.add_argument("--kills", type=int, help="100 for a release, and 50 for training")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    subject, kills = SUBJECTS[options.subject]
    sys.exit(not subject.survives(options.kills or kills, random.Random(options.seed)))


if __name__ == "__main__":
    main()
