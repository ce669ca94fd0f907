"""An attack outside ompcli: the best of a hundred random corners of the ball."""

from ompcli.attacks.base import Attack


class Corners(Attack):
    title = "random corners"

    def run(self, problem, verifier):
        for attempt in range(100):
            rows = verifier.open_rows()
            if len(rows) == 0:
                break
            standing = problem[rows]
            direction = standing.draws.normal(f"corner {attempt}", *standing.clean.shape[1:])
            corners = standing.threat.linear_optimum(direction, standing.clean, standing.eps)
            verifier.submit("corners", rows, corners)
            problem.report(attempt / 100)
