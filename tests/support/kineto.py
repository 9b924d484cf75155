"""Write Kineto's events for one process, with a clock that advances as they are written."""

import json
from contextlib import contextmanager

BASE_NS = 1_711_964_646_000_000_000
NODE = "autograd::engine::evaluate_function: "
#: Host time that passes on entering and on leaving each operator.
TICK_US = 2


class Events:
    def __init__(self, pid=1000, zero_us=4e12, record_shapes=True, element_type="float"):
        self.pid = self.thread = pid
        self.now_us = 0
        self._zero_us, self._record_shapes, self._element_type = zero_us, record_shapes, element_type
        self._host, self._device, self._last_id = [], [], 0

    def all(self):
        """The host's events, then the device's, which is the order that Kineto writes them in."""
        return self._host + self._device

    def document(self, **header):
        return {**header, "baseTimeNanoseconds": BASE_NS, "traceEvents": self.all()}

    def add(self, cat, name, start_us, end_us, dims=None, args=None):
        """Write a host span. ``dims`` holds a shape, or a list of shapes, for each argument."""
        args = {"External id": self._new_id(), **(args or {})}
        if dims is not None and self._record_shapes:
            types = [self._type_of(each) for each in dims]
            args = {"Input type": types, "Input Dims": [list(each) for each in dims], **args}
        self._host.append(self._span(cat, name, self.pid, self.thread, start_us, end_us, args))

    @contextmanager
    def span(self, name, dims=None, args=None, cat="cpu_op"):
        start_us = self.now_us = self.now_us + TICK_US
        yield
        self.now_us += TICK_US
        self.add(cat, name, start_us, self.now_us, dims, args)

    def label(self, name, dims=None, args=None):
        return self.span(name, dims, args, "user_annotation")

    def operator(self, name, dims=None, args=None):
        with self.span(name, dims, args):
            pass

    @contextmanager
    def on_thread(self, thread):
        before, self.thread = self.thread, thread
        yield
        self.thread = before

    def launch(self, name="cudaLaunchKernel"):
        """Write a launch, and return the correlation id for its kernel."""
        correlation, start_us = 500_000 + self._new_id(), self.now_us + TICK_US
        self.now_us = start_us + TICK_US
        args = {"cbid": 211, "correlation": correlation}
        self._device.append(self._span("cuda_runtime", name, self.pid, self.thread, start_us, self.now_us, args))
        flow = {"ph": "s", "id": correlation, "pid": self.pid, "tid": self.thread, "ts": self._time(start_us)}
        self._device.append({**flow, "cat": "ac2g", "name": "ac2g"})
        return correlation

    def kernel(self, name, start_us, end_us, correlation, device=0, stream=7, args=None, cat="kernel"):
        args = {"device": device, "stream": stream, "correlation": correlation, **(args or {})} if correlation else {}
        self._device.append(self._span(cat, name, device, stream, start_us, end_us, args))

    def memory(self, size_bytes, allocated_bytes, reserved_bytes, device, address=1):
        """Write an allocator's event; ``device`` -1 is the host."""
        args = {
            "Total Reserved": reserved_bytes,
            "Total Allocated": allocated_bytes,
            "Addr": address,
            "Bytes": size_bytes,
            "Device Id": device,
            "Device Type": int(device >= 0),
        }
        event = {"ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[memory]", "pid": self.pid}
        self._host.append({**event, "tid": self.thread, "ts": self._time(self.now_us), "args": args})

    def _span(self, cat, name, pid, tid, start_us, end_us, args):
        times = {"ts": self._time(start_us), "dur": round(end_us - start_us, 3)}
        return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}

    def _type_of(self, dims):
        return "" if not dims else "TensorList" if isinstance(dims[0], list) else self._element_type

    def _time(self, time_us):
        return round(self._zero_us + time_us, 3)

    def _new_id(self):
        self._last_id += 1
        return self._last_id


def kineto_text(document, *, key_per_line=True):
    """Lay a trace out as Kineto does: one key per line as in torch 2.13, or several as before."""
    gap = ",\n    " if key_per_line else ", "

    def event_text(event):
        keys = [
            f'"{key}": {value:.3f}' if key in ("ts", "dur") else f'"{key}": {json.dumps(value)}'
            for key, value in event.items()
            if key != "args"
        ]
        args = f',\n    "args": {{\n      {json.dumps(event["args"])[1:-1]}\n    }}' if "args" in event else ""
        return f"  {{\n    {gap.join(keys)}{args}\n  }}"

    events = "[\n" + ",\n".join(map(event_text, document["traceEvents"])) + "\n  ]"
    members = [f'  "{key}": {events if key == "traceEvents" else json.dumps(value)}' for key, value in document.items()]
    return ("{\n" + ",\n".join(members) + "\n}").encode()
