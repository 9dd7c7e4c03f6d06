"""Lesson 15."""

from math import inf

OFF_THE_ROAD = "(offsets[{!r}][:, -1].abs().amax(-1) > 1).float().mean()"  # share of test drives
EARLY, ONLINE = "['asked at the start']", "['asked as it learns']"

CLAIMS = {
    "15": [
        ("steer wrong by less than 0.02", "np.mean(errors)", 0, 0.02),
        ("many of their test drives leave the road", OFF_THE_ROAD.format("cloning"), 0.25, 1),
        (
            "More labels of the same kind do not help",
            "distance['cloning'][:, -1].mean() / distance['cloning'][:, 0].mean()",
            0.6,
            inf,
        ),
        ("This expert never leaves the middle", "shown['frame'][:, 0].abs().max()", 0, 1e-4),
        ("DAgger's clones all stay on the road", OFF_THE_ROAD.format("DAgger"), 0, 0),
        (
            "more than five times closer to the middle",
            "distance['cloning'][:, -1].mean() / distance['DAgger'][:, -1].mean()",
            5,
            inf,
        ),
        (
            "about as well as DAgger or better",
            "distance['cloning, in wind'][:, -1].mean() / distance['DAgger'][:, -1].mean()",
            0,
            1.5,
        ),
        ("needs only one round", "offsets['cloning, in wind'][:, 0].abs().max()", 0, 0.5),
        ("to within 15 km/h", f"50 * speeds[curves{ONLINE}.argmax()]", 55, 85),
        (
            "ends within 3 of the one that was told the true reward",
            f"(true{ONLINE} - true['true reward'])[-5:].mean()",
            -3,
            3,
        ),
        ("almost only slow rides", "(first_rides < 1.4).float().mean()", 0.95, 1),
        ("finds the flaw, and races", f"50 * runs{EARLY}[1][-1, :, -1].mean()", 110, inf),
        ("rises and stays high", f"predicted{EARLY}[-5:].mean() / predicted{EARLY}.max()", 0.95, 1),
        ("The true return rises at first", f"true{EARLY}.max() - true{EARLY}[0]", 5, inf),
        ("falls by more than 5", f"true{EARLY}.max() - true{EARLY}[-5:].mean()", 5, inf),
    ],
}
