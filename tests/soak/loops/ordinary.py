"""What every loop has, and what many have. These give no reason for a slow source."""

from tests.soak.loops.script import PLACES, indent

_STOCK = (
    "torch.optim.SGD({}, lr=0.1)",
    "torch.optim.SGD({}, lr=0.05, momentum=0.9, foreach=False)",
    "torch.optim.SGD({}, lr=0.05, momentum=0.9, nesterov=True)",
    "torch.optim.AdamW({}, lr=0.01)",
    "torch.optim.AdamW({}, lr=0.01, fused=True)",
    "torch.optim.RMSprop({}, lr=0.001)",
)
# Each reads {x} back, and says what it got.
_READS = (
    "say(step, {x}.sum().item())",
    "say(step, float({x}.abs().max()))",
    "say(step, {x}.flatten()[:4].tolist())",
    "say(step, digest({x}.cpu()))",
    'say(step, digest({x}.to("cpu")))',
    'say(step, digest({x}.to("cpu", torch.float64)))',
    "say(step, {x}.cpu().numpy().sum())",
    "say(step, digest(torch.empty({x}.shape).copy_({x})))",
    "say(step, {x}.flatten()[:3])",
    "say(step, {x}.argmax().item(), int(({x} > 0).sum()))",
    'say(step, "rising" if {x}.sum() > 0 else "falling")',
    "say(step, bool({x}.isnan().any()), torch.equal({x}, {x}.relu()))",
    "say(step, len({x}[{x} > 0]))",
    """\
pinned = torch.empty({x}.shape, pin_memory=True).copy_({x}, non_blocking=True)
torch.cuda.current_stream().synchronize()
say(step, digest(pinned))""",
    """\
torch.save({x}, f"saved-{{RANK}}.pt")
say(step, digest(torch.load(f"saved-{{RANK}}.pt", map_location="cpu")))""",
)


def read(script, tensor):
    return script.pick(*_READS).format(x=tensor)


def network(script):
    """Its gradients are far below the copy budget, just below it, just above or far above."""
    floats = script.copy_budget // 4
    width = 32 if floats < 1 << 16 else 512
    most = (floats - 17 * width) // (width + 1)
    classes = script.weighted(
        {32: 1, most - 2: 1, most + 1: 3 + 12 * ("uses gradients" in script.traits), 2 * most: 1}
    )
    middle = script.weighted({"": 3, "nn.Dropout(0.1), ": 2, f"nn.BatchNorm1d({width}), ": 1})
    script.add("setup", f"first, last = nn.Linear(16, {width}), nn.Linear({width}, {classes})")
    script.add("setup", f"network = nn.Sequential(first, {middle}nn.Tanh(), last).cuda()")
    script.add("report", 'say("weights", digest(network.state_dict()))')


def parallel(script):
    kinds = {"ddp": 4, "bucket views": 4 + 4 * ("uses gradients" in script.traits), "by hand": 1}
    script.traits.add(kind := script.weighted(kinds) if script.ranks > 1 else "alone")
    if kind in ("ddp", "bucket views"):
        options = ", gradient_as_bucket_view=True" * (kind == "bucket views")
        options += script.weighted({"": 5, ", bucket_cap_mb=0.001": 2, ", find_unused_parameters=True": 1})
        script.add("setup", f"model = nn.parallel.DistributedDataParallel(network{options})")
        return
    script.add("setup", "model = network")
    if kind == "by hand":
        script.add("backward", "for parameter in model.parameters():\n    dist.all_reduce(parameter.grad)")


def optimizers(script):
    """One, or several that share the parameters out. `optimizer` always has the last layer's bias."""
    shares = script.weighted(
        {
            ("model.parameters()",): 6,
            ("last.parameters()", "first.parameters()"): 2,
            ("[first.bias, last.bias]", "[first.weight]", "[last.weight]"): 1,
        }
    )
    names = [script.name("optimizer") for _ in shares]
    for name, parameters in zip(names, shares, strict=True):
        kind = (name == "optimizer" and script.custom_optimizer) or script.pick(*_STOCK)
        if "nesterov" in kind:
            script.traits.add("update writes gradients")
        script.add("setup", f"{name} = {kind.format(parameters)}")
        script.add("report", f'say("{name}", digest({name}.state_dict()["state"]))')
    script.chance.shuffle(names)
    script.optimizers = names


def passes(script):
    """The forward and backward passes, and the update."""
    script.add("run forward", "inputs, targets = batch()\noutputs = model(inputs)")
    script.add("run forward", "loss = nn.functional.cross_entropy(outputs, targets)")
    if script.maybe(0.2):
        script.traits.add("accumulation")
        code = "inputs, targets = batch()\nnn.functional.cross_entropy(model(inputs), targets).backward()"
        if script.traits & {"ddp", "bucket views"} and script.maybe(0.7):
            code = f"with model.no_sync():\n{indent(code)}"
        script.add("accumulate", code)
    if len(script.optimizers) == 1 and not script.custom_optimizer and script.maybe(0.1):
        script.traits.add("update writes gradients")
        script.add("setup", "scaler = torch.amp.GradScaler(init_scale=4, growth_interval=2)")
        script.add("run backward", "scaler.scale(loss).backward()")
        script.add("update", "scaler.step(optimizer)\nscaler.update()")
        return
    script.add("run backward", "loss.backward()")
    script.add("update", "\n".join(f"{name}.step()" for name in script.optimizers))


def zero_grad(script):
    each = "for parameter in model.parameters():\n    "
    forms = {
        "\n".join(f"{name}.zero_grad()" for name in script.optimizers): 4,
        "model.zero_grad()": 2,
        each + "parameter.grad = None": 1,
    }
    in_place = {
        "\n".join(f"{name}.zero_grad(set_to_none=False)" for name in script.optimizers): 3,
        "model.zero_grad(set_to_none=False)": 1,
        each + "if parameter.grad is not None:\n        parameter.grad.zero_()": 1,
    }
    code = script.weighted(in_place if "fixed gradients" in script.traits else forms | in_place)
    if "grad.zero_()" in code or ("grad = None" in code and "bucket views" in script.traits):
        script.traits.add("clears by hand")
    places = {"start": 2, "forward": 2 * ("accumulation" not in script.traits), "stepped": 5}
    when = f"not {script.oddly}" if "carried gradients" in script.traits else None
    script.add(script.weighted(places), code, when)


def logging(script):
    when = script.pick(None, "step % 2 == 0", "RANK == 0", f"step == {script.odd_step}")
    script.add(script.pick(*PLACES[1:]), read(script, "loss.detach()"), when)


def metrics(script):
    total, correct = script.figure("total_loss"), script.figure("correct")
    code = f"{total} += loss.detach()\n{correct} += (outputs.argmax(1) == targets).sum()"
    script.add(script.pick("forward", "backward"), code)


def clipping(script):
    script.add("backward", "norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)")
    script.add("end", read(script, "norm"), "step % 3 == 0")


def schedule(script):
    script.add("setup", "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)")
    script.add("end", "schedule.step()")


def moving_average(script):
    average = script.state("average", "last.bias.detach().clone()")
    script.add("end", f"{average}.lerp_(last.bias.detach(), 0.25)", script.pick(None, "RANK == 0"))


def evaluation(script):
    code = f"with torch.no_grad():\n    features = first(batch()[0])\n{read(script, 'features')}"
    script.add("end", code, script.pick("step % 3 == 2", script.oddly))


def saving(script):
    code = 'torch.save([network.state_dict(), optimizer.state_dict()], f"checkpoint-{RANK}.pt")'
    script.add("end", code, f"step == {script.odd_step}")
    script.add("report", 'say("saved", digest(torch.load(f"checkpoint-{RANK}.pt", map_location="cpu")))')


HABITS = logging, metrics, clipping, schedule, moving_average, evaluation, saving
