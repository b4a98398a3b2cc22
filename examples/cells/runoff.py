"""A rainfall-runoff model of twelve scalar stores, in the manner of HBV, calibrated by gradient.

    python -m examples.cells.runoff FORCING.txt STREAMFLOW.txt

The files are one catchment's Daymet forcing and USGS discharge from CAMELS-US. Each row of the batch is a
separate set of parameters, so that many starts are calibrated at once. Water is in mm, and a step is a day.
"""

import argparse

import numpy as np

import loopgrad as lg

from .training import fit

BOUNDS = {
    "snow_catch": (0.6, 1.4),  # corrects the gauge
    "freezing": (-3, 3),  # °C
    "band_gap": (0, 6),  # °C between the low and the high half of the catchment
    "melt_rate": (0.5, 8),  # mm for each degree and day
    "snow_holds": (0, 0.2),  # liquid water, as a share of the ice
    "canopy_size": (0, 4),
    "evaporation": (0.5, 2),  # corrects the demand
    "soil_size": (30, 400),
    "soil_shape": (1, 6),
    "root_size": (10, 300),
    "seepage": (0, 0.1),
    "fast_rate": (0.005, 0.2),
    "fast_shape": (1, 2),
    "percolation": (0, 6),
    "middle_rate": (0.02, 0.3),
    "deep_share": (0, 1),
    "deep_rate": (0.001, 0.05),
    "river_rate": (0.3, 1),
}
WARM_UP = 180  # days in which the stores fill, and nothing is scored


def weights(rng, starts=32):
    return {name: rng.standard_normal(starts, np.float32) for name in BOUNDS}


def parameters(p):
    """Maps the unconstrained weights into their BOUNDS."""
    return {name: low + (high - low) * lg.sigmoid(p[name]) for name, (low, high) in BOUNDS.items()}


def take_out(store, wanted):
    """Takes the wanted water from a store, as far as it has any. Returns what is left and what was taken."""
    taken = np.minimum(store, wanted)
    return store - taken, taken


def snow_band(k, ice, liquid, falling, warmth):
    """One day of the snowpack in one elevation band. Returns its two stores, and the water released."""
    frozen = falling * lg.sigmoid(-2 * warmth)
    ice, melted = take_out(ice + k["snow_catch"] * frozen, k["melt_rate"] * np.maximum(warmth, 0))
    liquid = liquid + melted + falling - frozen
    released = np.maximum(liquid - k["snow_holds"] * ice, 0)
    return (ice, liquid - released), released


def simulate(p, rain, temperature, demand):
    """Each day's discharge, (T, starts), from the weather, which is (T,) and the same for every start."""
    k = parameters(p)

    def step(stores, weather):
        canopy, low, high, soil, roots, fast, middle, deep, upstream, downstream = stores
        rain, temperature, demand = weather
        demand, warmth = demand * k["evaporation"], temperature - k["freezing"]

        canopy, dried = take_out(canopy + rain, demand)
        canopy, falling = take_out(canopy, np.maximum(canopy - k["canopy_size"], 0))
        low, from_low = snow_band(k, *low, falling, warmth + k["band_gap"] / 2)
        high, from_high = snow_band(k, *high, falling, warmth - k["band_gap"] / 2)

        water, wetness = (from_low + from_high) / 2, np.minimum(soil / k["soil_size"], 1)
        runoff = water * wetness ** k["soil_shape"]
        soil, from_soil = take_out(soil + water - runoff, (demand - dried) * wetness)
        soil, seeped = take_out(soil, k["seepage"] * soil * wetness)
        roots, _ = take_out(roots + seeped, (demand - dried - from_soil) * roots / k["root_size"])
        roots, spilled = take_out(roots, np.maximum(roots - k["root_size"], 0))

        fast, sunk = take_out(fast + runoff, k["percolation"])
        fast, quick_flow = take_out(fast, k["fast_rate"] * fast ** k["fast_shape"])
        middle, deep = middle + (1 - k["deep_share"]) * sunk, deep + k["deep_share"] * sunk + spilled
        middle_flow, base_flow = k["middle_rate"] * middle, k["deep_rate"] * deep
        middle, deep = middle - middle_flow, deep - base_flow

        upstream = upstream + quick_flow + middle_flow + base_flow
        downstream = downstream + k["river_rate"] * upstream
        discharge = k["river_rate"] * downstream
        upstream, downstream = (1 - k["river_rate"]) * upstream, downstream - discharge
        return (canopy, low, high, soil, roots, fast, middle, deep, upstream, downstream), discharge

    dry = np.zeros_like(k["soil_size"])
    stores = dry, (dry, dry), (dry, dry), k["soil_size"] / 2, k["root_size"] / 2, dry, dry, dry + 20, dry, dry
    return lg.scan(step, stores, (rain, temperature, demand))[1]


def efficiency(discharge, observed):
    """Nash and Sutcliffe's score for each start: 1 is perfect, 0 is no better than the mean flow."""
    known = ~np.isnan(observed)
    mean = np.sum(np.where(known, observed, 0)) / np.sum(known)
    errors = np.where(known[:, None], discharge - observed[:, None], 0)
    return 1 - np.sum(errors**2, axis=0) / np.sum(np.where(known, observed - mean, 0) ** 2)


def loss(p, rain, temperature, demand, observed):
    return np.mean(1 - efficiency(simulate(p, rain, temperature, demand), observed))


def batch(rng, T=1096):
    """Made-up weather and discharge, for tests and timing where the real files are not at hand."""
    rain = rng.exponential(8, T) * (rng.random(T) < 0.4)
    temperature = 6 - 13 * np.cos(np.arange(T) * 2 * np.pi / 365) + 4 * rng.standard_normal(T)
    observed = np.where(rng.random(T) < 0.05, np.nan, np.convolve(rain, 0.1 * 0.85 ** np.arange(40))[:T])
    return tuple(a.astype(np.float32) for a in (rain, temperature, np.maximum(temperature, 0) / 6, observed))


def read_camels(forcing_path, flow_path):
    """Rain, temperature, evaporative demand and discharge (NaN if unknown), up to the last gauged day."""
    area = np.loadtxt(forcing_path, skiprows=2, max_rows=1)  # m²
    forcing = np.loadtxt(forcing_path, skiprows=4)
    gauged = {tuple(row[:3]): row[3] for row in np.loadtxt(flow_path, usecols=(1, 2, 3, 4)) if row[3] >= 0}
    cubic_feet_a_second = np.array([gauged.get(tuple(row[:3]), np.nan) for row in forcing])
    observed = cubic_feet_a_second * 0.3048**3 * 86400 / area * 1000
    days = np.flatnonzero(~np.isnan(observed))
    if len(days) < 2 * 365:
        raise ValueError(f"the two files have {len(days)} days in common; calibration needs two years")
    daylight, rain, _, _, warmest, coldest = forcing[:, 4:10].T
    temperature = (warmest + coldest) / 2
    saturation = 0.611 * np.exp(17.27 * temperature / (temperature + 237.3))  # kPa
    demand = 29.8 * (daylight / 3600) * saturation / (temperature + 273.2)  # Hamon's formula
    return tuple(a[days[0] : days[-1] + 1].astype(np.float32) for a in (rain, temperature, demand, observed))


def main(forcing_path, flow_path):
    *weather, observed = read_camels(forcing_path, flow_path)
    day = np.arange(len(observed))
    last_third = day >= 2 * len(day) // 3
    calibration = np.where((day >= WARM_UP) & ~last_third, observed, np.nan)
    p = fit(loss, weights(np.random.default_rng(0)), lambda: (*weather, calibration), steps=200, lr=0.1)

    discharge = simulate(p, *weather)
    fitted = efficiency(discharge, calibration)
    best = np.argmax(fitted)
    held_out = efficiency(discharge, np.where(last_third, observed, np.nan))[best]
    for name, values in parameters(p).items():
        print(f"{name:12} {values[best]:8.3f}")
    print(
        f"efficiency of the best start: {fitted[best]:.2f} in calibration, {held_out:.2f} on the last third"
    )
    return fitted[best], held_out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("forcing_path")
    parser.add_argument("flow_path")
    main(**vars(parser.parse_args()))
