"""Runs the same checks on a real GPU, on copies of the guarded arrays."""

from poolkit._gpu.runtime import driver

from .checks import Bench


class GpuBench(Bench):
    def execute(self, plan, addresses, raws, scratch, alpha, beta):
        with driver.current(self.device.ordinal):
            # Each copy ends where its allocation does, which is what a sanitizer can see.
            hosts = [raw.ctypes.data for raw in (*raws, scratch)]
            sizes = [raw.size for raw in (*raws, scratch)]
            blocks = [
                int(driver.call("cuMemAlloc", max(host % 16 + size, 1)))
                for host, size in zip(hosts, sizes, strict=True)
            ]
            copies = [block + host % 16 for block, host in zip(blocks, hosts, strict=True)]
            spans = [span for span in zip(copies, hosts, sizes, strict=True) if span[2]]
            for copy, host, size in spans:
                driver.call("cuMemcpyHtoD", copy, host, size)
            moved = [a - h + c for a, h, c in zip(addresses, hosts, copies, strict=False)]
            plan.run([max(address, 0) for address in moved], copies[-1], 0, alpha, beta)
            for copy, host, size in spans:
                driver.call("cuMemcpyDtoH", host, copy, size)
            for block in blocks:
                driver.call("cuMemFree", block)
