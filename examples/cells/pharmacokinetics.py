"""A drug's concentration in 50 subjects, by an ODE solver that adapts its steps to each of them.

The dose passes from the gut to the blood, is exchanged with the tissue, and is cleared by an enzyme that
saturates. Each subject's six parameters are the typical ones times effects of its own, with a normal prior.
The gradient is that of the solver's own steps.
"""

import numpy as np
from scipy import integrate

import loopgrad as lg

from .training import minimize

NAMES = "absorption", "to tissue", "from tissue", "fastest clearance", "half saturation", "volume"
TYPICAL = np.array([1.2, 0.4, 0.25, 12.0, 30.0, 20.0])
SUBJECTS, SPREAD, NOISE = 50, 0.2, 0.05
RTOL, ATOL, FIRST_STEP = 1e-6, 1e-8, 0.05

# The Dormand-Prince method. Its last stage is at the new point, and ERROR weighs the stages into its error.
STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]


def weights(rng):
    return {"log_typical": np.log(TYPICAL) + 0.3, "effects": np.zeros((SUBJECTS, len(TYPICAL)))}


def batch(rng, T=12):
    """The doses (50,), the hours of the samples (T,), and the concentrations in them (50, T)."""
    doses, times = rng.choice([100.0, 200.0, 400.0], SUBJECTS), np.geomspace(0.25, 24, T)
    own = TYPICAL * np.exp(SPREAD * rng.standard_normal((SUBJECTS, len(TYPICAL))))
    exact = np.stack([in_scipy(theta, dose, times) for theta, dose in zip(own, doses)])
    return doses, times, exact * np.exp(NOISE * rng.standard_normal(exact.shape))


def velocity(theta, amounts):
    absorption, to_tissue, from_tissue, fastest, half, _ = theta
    gut, blood, tissue = amounts
    absorbed, exchanged = absorption * gut, to_tissue * blood - from_tissue * tissue
    return -absorbed, absorbed - exchanged - fastest * blood / (half + blood), exchanged


def weighed(factors, slopes):
    """The sum of each factor times its slope, for each compartment."""
    return [sum(a * k for a, k in zip(factors, ks) if a) for ks in zip(*slopes)]


def dormand_prince(theta, amounts, dt):
    """One step. Returns the new amounts, and their mean squared error as a share of the tolerance."""
    slopes = [velocity(theta, amounts)]
    for factors in STAGES:
        new = tuple(y + dt * k for y, k in zip(amounts, weighed(factors, slopes)))
        slopes.append(velocity(theta, new))
    errors = [dt * k / (ATOL + RTOL * np.abs(y)) for y, k in zip(new, weighed(ERROR, slopes))]
    return new, lg.stop_gradient(sum(e * e for e in errors) / len(errors))


def concentrations(theta, dose, times):
    """One subject's concentration in the blood at each of the times."""
    theta = tuple(theta)

    def step(state, end):
        def attempt(state):
            t, dt, amounts = state
            is_last = dt >= end - t
            taken = np.where(is_last, end - t, dt)
            new, error = dormand_prince(theta, amounts, taken)
            accepted = error <= 1
            proposed = taken * np.clip(0.9 * (error + 1e-20) ** -0.1, 0.2, 5)
            return (
                np.where(accepted, np.where(is_last, end, t + dt), t),
                np.where(accepted & is_last, dt, proposed),  # a step that was cut short says little
                tuple(np.where(accepted, a, b) for a, b in zip(new, amounts)),
            )

        t, dt, amounts = lg.while_loop(lambda state: state[0] < end, attempt, state)
        return (t, dt, amounts), amounts[1] / theta[-1]

    zero = np.zeros_like(dose)
    return lg.scan(step, (zero, zero + FIRST_STEP, (dose, zero, zero)), times)[1]


def loss(p, doses, times, measured, solve=concentrations):
    """The negative log-posterior for each subject, up to a constant."""
    own = np.exp(p["log_typical"] + SPREAD * p["effects"])
    residuals = np.log(lg.vmap(solve, (0, 0, None))(own, doses, times) / measured) / NOISE
    return (np.sum(residuals**2) + np.sum(p["effects"] ** 2)) / (2 * len(doses))


def in_scipy(theta, dose, times):
    """``concentrations`` by SciPy, to many more digits."""
    amounts = integrate.odeint(
        lambda y, t: velocity(theta, y), [dose, 0, 0], [0, *times], rtol=1e-11, atol=1e-12
    )
    return amounts[1:, 1] / theta[-1]


def in_diffrax(theta, dose, times):
    """``concentrations`` by diffrax, with the same method and tolerances. It needs JAX's float64."""
    import diffrax

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, amounts, theta: velocity(theta, amounts)),
        diffrax.Dopri5(),
        t0=0.0,
        t1=times[-1],
        dt0=FIRST_STEP,
        y0=(dose, 0 * dose, 0 * dose),
        args=theta,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(RTOL, ATOL),
    )
    return solution.ys[1] / theta[-1]


def main():
    rng = np.random.default_rng(0)
    p, _ = minimize(lg.jit(lg.value_and_grad(loss)), weights(rng), *batch(rng))
    found = np.exp(p["log_typical"])
    for name, estimate, truth in zip(NAMES, found, TYPICAL):
        print(f"{name:18}{estimate:8.3f}   (true: {truth})")
    return found


if __name__ == "__main__":
    main()
