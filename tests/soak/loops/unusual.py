"""What is legal and rare, and breaks a guess about which memory is dead or which updates are equal.

Any source may serve these loops. Most do their odd thing in one step, which validation does not replay.
"""

from tests.soak.loops.ordinary import read
from tests.soak.loops.script import PLACES, indent

KIB, MIB = 1 << 10, 1 << 20

_ALIASES = (
    "{x}",
    "{x}.detach()",
    "{x}.data",
    "{x}.view(-1)",
    "{x}.view(-1)[5:]",
    "{x}.view(-1)[1::3]",
    "{x}[-4:]",
    "{x}.chunk(2)[1]",
    "{x}.t()",
    "{x}.as_strided((4,), (2,), {x}.storage_offset() + 1)",
    'torch.empty(0, device="cuda").set_({x}.untyped_storage(), {x}.storage_offset(), (8,))',
    "torch.from_dlpack({x})",
)


def _use(script, tensor, is_writable=False):
    """Code after which the job's results depend on the tensor's values."""
    kinds = {
        "read": 3,
        "sum": 2,
        "count": 2,
        "copy": 1,
        "loss": 2,
        "side stream": 1,
        "write": 2 * is_writable,
    }
    match script.weighted(kinds):
        case "read":
            return read(script, tensor)
        case "sum":
            return f"{script.figure('total')} += {tensor}.abs().sum()"
        case "count":
            return f"{script.figure('large')} += ({tensor}.abs() > 1e-3).sum()"
        case "copy":
            return f"{script.state('history', '[]')}.append({tensor}.clone())"
        case "loss":
            emphasis = script.state("emphasis", 'torch.ones((), device="cuda")')
            script.add("run forward", f"loss = loss * {emphasis}")
            return f"{emphasis} = 0.5 + ({tensor}.abs() > 1e-4).float().mean()"
        case "side stream":
            script.once("setup", "side = torch.cuda.Stream()")
            return (
                "side.wait_stream(torch.cuda.current_stream())\n"
                f"with torch.cuda.stream(side):\n    {script.figure('size')} += {tensor}.abs().sum()\n"
                "torch.cuda.current_stream().wait_stream(side)"
            )
    # To overwrite a part of it does not make the rest dead.
    return f"{tensor}[:1].zero_()\n{_use(script, tensor)}"


def _use_late(script, code, places=("stepped", "end", "end", "start", "forward")):
    """After an update, or early in the next iteration."""
    place = script.pick(*places)
    step = script.odd_step + (PLACES.index(place) < PLACES.index("stepped"))
    whens = {f"step == {step}": 6, f"(RANK, step) == ({script.odd_rank}, {step})": 2, f"step >= {step}": 1}
    script.add(place, code, script.weighted(whens | {"step > 0": 1}))
    script.exposed.append("after")


def _keep(script, word, tensor, is_writable=True):
    name = script.name(word)
    script.add("setup", f"{name} = None")
    script.add("backward", f"{name} = {script.pick(*_ALIASES).format(x=tensor)}")
    _use_late(script, _use(script, name, is_writable))


def kept_gradient(script):
    _keep(script, "gradient", script.pick("last.bias.grad", "last.weight.grad", "first.weight.grad"))


def kept_output(script):
    _keep(script, "scores", "outputs.detach()")


def kept_activation(script):
    """By a hook of the module's."""
    seen = script.name("activations")
    hook = f"lambda module, inputs, output: {seen}.update(newest=output.detach())"
    script.add("setup", f"{seen} = {{}}\n{script.pick('first', 'last')}.register_forward_hook({hook})")
    _keep(script, "activation", f'{seen}["newest"]')


def kept_by_gradient_hook(script):
    seen = script.name("gradients")
    hook = f"lambda parameter: {seen}.update(newest=parameter.grad)"
    script.add("setup", f"{seen} = {{}}\nlast.weight.register_post_accumulate_grad_hook({hook})")
    _keep(script, "local_gradient", f'{seen}["newest"]')


def kept_bucket(script):
    """A communication hook sees DDP's own buffer."""
    if not script.traits & {"ddp", "bucket views"}:
        return kept_gradient(script)
    script.add("imports", "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks")
    script.add(
        "definitions",
        """
        def noting_hook(buckets, bucket):
            buckets[bucket.index()] = bucket.buffer()
            return default_hooks.allreduce_hook(None, bucket)
        """,
    )
    script.add("setup", "buckets = {}\nmodel.register_comm_hook(buckets, noting_hook)")
    return _keep(script, "reduced", "buckets[0]")


def gradient_momentum(script):
    """Once, the last step's gradient goes into this step's."""
    name = script.name("carried")
    script.add("setup", f"{name} = None")
    script.add("backward", f"if step == {script.odd_step + 1}:\n    last.bias.grad.add_({name}, alpha=0.5)")
    script.add("backward", f"{name} = last.bias.grad")
    script.exposed.append("after")


def skipped_zero_grad(script):
    script.traits.add("carried gradients")
    script.exposed.append("after")


def linear_probe(script):
    """A second model, of the rank's own, learns from the first one's outputs after its update."""
    script.add("setup", "probe = nn.Linear(last.out_features, 8).cuda()")
    script.add("setup", "probe_optimizer = torch.optim.SGD(probe.parameters(), lr=0.1, momentum=0.9)")
    script.add("report", 'say("probe", digest(probe.state_dict()))')
    code = """
        nn.functional.cross_entropy(probe(outputs.detach()), targets).backward()
        probe_optimizer.step()
        probe_optimizer.zero_grad()
        """
    script.add("end", code, script.pick(None, f"step % 2 == {script.odd_step % 2}"))
    script.exposed += "in", "after"


def _use_by_address(script, code):
    """A gradient keeps its address if it is zeroed in place, or from step 1 on if it is part of a bucket."""
    if "bucket views" not in script.traits:
        script.traits.add("fixed gradients")
    # It is of use only until it is zeroed, and a bucket outlives `zero_grad`.
    place = script.pick(*("stepped", "stepped") if "fixed gradients" in script.traits else ("forward", "end"))
    script.add(place, code, f"step == {script.odd_step + (place == 'forward')}")
    script.exposed.append("after")


def gradient_by_array_interface(script):
    """As another library would see it: the same memory, and another storage."""
    script.add("imports", "from types import SimpleNamespace")
    code = """
        foreign = SimpleNamespace(__cuda_array_interface__=last.bias.grad.__cuda_array_interface__)
        shared = torch.as_tensor(foreign, device="cuda")
        """
    script.add("backward", code, "step == 2")
    _use_by_address(script, _use(script, "shared"))


def graph_on_gradient(script):
    """No call names the gradient: its address is in a CUDA graph that was captured long before."""
    graph, large = script.name("graph"), script.figure("large")
    code = f"with torch.cuda.graph({graph}):\n    {large} += (last.bias.grad.abs() > 1e-3).sum()"
    script.add("backward", f"{graph} = torch.cuda.CUDAGraph()\n{code}", "step == 2")
    _use_by_address(script, f"{graph}.replay()")


def table_of_addresses(script):
    """As multi-tensor kernels have. The simulator's Triton follows only an offset, within one segment."""
    script.add("imports", "import triton")
    script.add("imports", "import triton.language as tl")
    script.add(
        "definitions",
        """
        @triton.jit
        def mark_large(mask, table):
            index = tl.arange(0, 32)
            gradient = tl.load(mask + tl.load(table) + index)
            tl.store(mask + index, (tl.abs(gradient) > 1e-3).to(tl.float32))
        """,
    )
    mask = script.state("mask", 'torch.ones(32, device="cuda")')
    code = f"""
        assert last.bias.grad.data_ptr() >> 21 == {mask}.data_ptr() >> 21
        table = torch.tensor([(last.bias.grad.data_ptr() - {mask}.data_ptr()) // 4], device="cuda")
        """
    script.add("backward", code, "step == 2")
    _use_by_address(script, f"mark_large[(1,)]({mask}, table)")


def _in_the_update(script, code):
    name = script.name("during_step")
    script.add("definitions", f"@torch.no_grad()\ndef {name}(optimizer, args, kwargs):\n{indent(code)}")
    hook = script.pick("pre", "post", "post")
    script.add("setup", f"{script.pick(*script.optimizers)}.register_step_{hook}_hook({name})")
    script.exposed.append("in")


def own_tensor_in_update(script):
    """Every rank runs the same kernels, on a tensor that is zero but for once."""
    level = script.figure("level")
    script.add("backward", f"{level}.fill_(0.25 if {script.oddly} else 0.0)")
    if script.maybe(0.25):
        return _in_the_update(script, f"last.bias.add_({level})")
    peak = script.figure("peak")
    uses = f"torch.maximum({peak}, {level}, out={peak})", f"torch._foreach_add_([{peak}], [{level}])"
    return _in_the_update(script, script.pick(*uses))


def own_scalar_in_update(script):
    """Every rank runs the same kernels on the same tensors, and once with another argument."""
    product = "addmv_(first.weight[:16], last.bias[16:32], alpha"
    if "varying" in script.traits:  # it would part the replicas by chance, which is what a bad GPU does
        product = "addcmul_(first.weight[:16, 0], last.bias[16:32], value"
    uses = (
        f"last.bias.mul_(0.5 if {script.oddly} else 0.99)",
        f"last.bias.add_(last.bias.grad, alpha=-0.5 if {script.oddly} else -0.01)",
        f"last.weight.clamp_(max=0.05 if {script.oddly} else 1.0)",
        f"last.bias[3 if {script.oddly} else 2].add_(0.125)",
        f"torch._foreach_mul_([first.bias, last.bias], [0.99, 0.5 if {script.oddly} else 0.99])",
        f"last.bias.mul_(torch.tensor(0.5 if {script.oddly} else 0.99))",
        f"first.weight[1 if {script.oddly} else 0].zero_()",
        f"first.weight[0].copy_(first.weight[2 if {script.oddly} else 1])",
        f"last.bias[:16].{product}=0.5 if {script.oddly} else 0.01)",
    )
    _in_the_update(script, script.pick(*uses))


def own_record_in_update(script):
    """The update leaves something behind that is no weight."""
    match script.pick("count", "average", "list", "rebind", "read", "gradient"):
        case "count":
            code = f"{script.figure('spikes')}.add_(1.0 if {script.oddly} else 0.0)"
        case "average":
            average = script.state("shadow", "last.bias.detach().clone()")
            code = f"{average}.lerp_(last.bias, 0.25 if {script.oddly} else 0.0)"
        case "list":
            code = (
                f"if step == {script.odd_step}:\n    {script.state('norms', '[]')}.append(last.bias.norm())"
            )
        case "rebind":
            newest = script.state("newest", "{}")
            code = f'{newest}["size"] = last.bias.abs().sum()'
            _use_late(script, _use(script, f'{newest}["size"]'))
        case "read":
            code = f"if {script.oddly}:\n{indent(read(script, 'last.bias.detach()'))}"
        case _:
            code = f"last.bias.grad.mul_(0.5 if step == {script.odd_step} else 1.0)"
            _keep(script, "scaled", "last.bias.grad")
    _in_the_update(script, code)


def noise_in_update(script):
    """The ranks draw the same noise until one of them has drawn something else."""
    script.add("backward", 'torch.rand(4, device="cuda")', script.oddly)
    _in_the_update(script, "last.bias.add_(torch.randn_like(last.bias), alpha=0.01)")


def own_input_to_update(script):
    changes = (
        'optimizer.param_groups[0]["lr"] *= 0.5',
        'optimizer.param_groups[0]["weight_decay"] = 0.1',
        'optimizer.param_groups[0]["maximize"] = True',
        "last.bias.grad[4:].mul_(0.5)",
        "last.bias.grad.copy_(last.bias.grad.flip(0))",
    )
    script.add("backward", script.pick(*changes), script.oddly)
    script.exposed.append("in")


def weights_changed_outside(script):
    changes = (
        "last.weight.data.clamp_(-0.1, 0.1)",
        "last.bias.detach()[2:6].zero_()",
        "first.weight.data = first.weight.data * 0.5",
        "first.bias.data.copy_(torch.full(first.bias.shape, 0.25))",
        "for value in optimizer.state[last.bias].values():\n    value.mul_(2)",
    )
    when = script.pick(script.oddly, f"step == {script.odd_step}")
    script.add(script.pick("backward", "end"), script.pick(*changes), when)
    script.exposed.append(script.pick("in", "after"))


def upload(script):
    """On both sides of the size from which one is lent, and of the size that forces a snapshot."""
    floats = script.pick(64 * KIB, MIB - 4, MIB, 7 * MIB // 4) // 4
    source = f"torch.arange(step, step + {floats}.0)" + script.pick("", ".pin_memory()")
    code = f"{script.figure('uploaded')} += {source}.cuda(non_blocking=True)[-8:].sum()"
    script.add(script.pick(*PLACES), code, f"step == {script.odd_step}")
    script.exposed.append("after")


def own_table(script):
    """On both sides of --snapshot-memory, of a snapshot's chunk, and of the limit on private memory."""
    floats = script.weighted({MIB // 2: 4, 3 * MIB: 4, 5 * MIB: 4, 257 * MIB: 1}) // 4
    table = script.name("replay_buffer")
    script.add("setup", f'{table} = torch.zeros({floats}, device="cuda")')
    script.add(script.pick(*PLACES[1:]), f"{table}[step * {floats // script.steps}] = loss.detach()")
    script.add("report", f'say("{table}", digest({table}[:: {floats // script.steps}]))')


def flat_weights(script):
    """Before there is an optimizer. The spare floats at the end are for `Script.figure`."""
    script.traits.add("flat weights")
    script.add(
        "setup",
        """
        flat = torch.zeros(sum(each.numel() for each in network.parameters()) + 16, device="cuda")
        offset = 0
        for parameter in network.parameters():
            part = flat[offset : offset + parameter.numel()].view_as(parameter)
            parameter.data = part.copy_(parameter.data)
            offset += parameter.numel()
        """,
    )


# With how often each is drawn. Triton takes seconds to start.
OF_GRADIENTS = {
    kept_gradient: 16,
    kept_by_gradient_hook: 3,
    kept_bucket: 3,
    gradient_momentum: 2,
    skipped_zero_grad: 2,
    gradient_by_array_interface: 2,
    graph_on_gradient: 2,
    table_of_addresses: 1,
}
OF_UPDATES = {
    own_tensor_in_update: 9,
    own_scalar_in_update: 7,
    own_record_in_update: 7,
    own_input_to_update: 5,
    noise_in_update: 2,
}
OTHERS = {
    kept_output: 6,
    kept_activation: 3,
    linear_probe: 3,
    weights_changed_outside: 4,
    upload: 3,
    own_table: 3,
}
