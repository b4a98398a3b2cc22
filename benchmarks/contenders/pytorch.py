"""PyTorch's fused layers."""

import torch


def load(layer, arrays):
    layer.load_state_dict({name: torch.from_numpy(w) for name, w in arrays.items()})
    return layer


def recurrent(case, layers=1):
    return getattr(torch.nn, case.cell.upper())(case.inputs, case.H, layers)


def gradient(case):
    _, p, (xs,) = case.problem()
    names = {"wx": "weight_ih_l0", "wh": "weight_hh_l0", "b": "bias_ih_l0", "bh": "bias_hh_l0"}
    layer = load(recurrent(case), {"bias_hh_l0": 0 * p["b"]} | {names[k]: w.T for k, w in p.items()})
    weights = [getattr(layer, names[k]) for k in p]
    xs = torch.from_numpy(xs)

    def run():
        ys, _ = layer(xs)
        loss = (ys * ys).sum()
        grads = torch.autograd.grad(loss, weights)
        return {"loss": loss.item()} | {k: g.numpy().T for k, g in zip(p, grads)}

    return run


def training_step(case):
    parts, ids, labels = case.problem()
    embedding = load(torch.nn.Embedding(case.symbols, case.inputs), parts[0])
    rnn = load(recurrent(case, case.layers), parts[1])
    readout = load(torch.nn.Linear(case.H, case.symbols), parts[2])
    weights = [*embedding.parameters(), *rnn.parameters(), *readout.parameters()]
    optimizer = torch.optim.Adam(weights, case.lr, fused=True)
    ids, labels = torch.from_numpy(ids), torch.from_numpy(labels)

    def run():
        optimizer.zero_grad()
        ys, _ = rnn(embedding(ids))
        loss = torch.nn.functional.cross_entropy(readout(ys).flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, case.clip)
        optimizer.step()
        return {"loss": loss.item(), "read-out": readout.weight.detach().numpy()}

    return run
