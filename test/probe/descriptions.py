"""Our own descriptions of machines, in hwloc's XML. They were not recorded on hardware."""

import itertools
import xml.etree.ElementTree as ET


class Description:
    def __init__(self, host, sockets, cores):
        self.root = ET.Element("topology", version="2.0")
        self.numbers = itertools.count(1)
        self.gpus = []
        everything = self.sets(range(sockets * cores), range(sockets))
        allowed = {"allowed_cpuset": everything["cpuset"], "allowed_nodeset": everything["nodeset"]}
        machine = self.add(self.root, "Machine", os_index=0, **everything, **allowed)
        ET.SubElement(machine, "info", name="HostName", value=host)
        self.sockets = []
        for socket in range(sockets):
            cpus = range(socket * cores, (socket + 1) * cores)
            package = self.add(machine, "Package", os_index=socket, **self.sets(cpus, [socket]))
            self.add(package, "NUMANode", os_index=socket, **self.sets(cpus, [socket]))
            for cpu in cpus:
                core = self.add(package, "Core", os_index=cpu, **self.sets([cpu], [socket]))
                self.add(core, "PU", os_index=cpu, **self.sets([cpu], [socket]))
            self.sockets.append(package)

    @staticmethod
    def sets(cpus, nodes):
        def mask(bits):
            value = sum(1 << bit for bit in bits)
            words = [value >> shift & 0xFFFFFFFF for shift in range(0, value.bit_length(), 32)]
            return ",".join(f"0x{word:08x}" for word in reversed(words))

        both = {"cpuset": mask(cpus), "nodeset": mask(nodes)}
        return both | {f"complete_{name}": value for name, value in both.items()}

    def add(self, parent, kind, **attributes):
        attributes |= {"type": kind, "gp_index": next(self.numbers)}
        ordered = {"type": kind} | {name: str(value) for name, value in attributes.items()}
        return ET.SubElement(parent, "object", ordered)

    def host_bridge(self, socket):
        return self.add(
            self.sockets[socket], "Bridge", bridge_type="0-1", bridge_pci="0000:[00-ff]"
        )

    def ports(self, parent, depth):
        """A root port is one level, and each switch two more."""
        for _ in range(depth):
            place = {"bridge_pci": "0000:[00-ff]", "pci_busid": "0000:00:01.0"}
            kind = "0604 [1000:c030] [0000:0000] 00"
            parent = self.add(parent, "Bridge", bridge_type="1-1", pci_type=kind, **place)
        return parent

    def gpu(self, port, model):
        """With the simulator's addresses and UUIDs."""
        number = len(self.gpus)
        address = f"0000:{0x18 + number:02x}:00.0"
        kind = "0302 [10de:2330] [10de:16c1] a1"
        device = self.add(port, "PCIDev", pci_busid=address, pci_type=kind)
        nvml = self.add(device, "OSDev", name=f"nvml{number}", osdev_type=1)
        uuid = f"GPU-51d000{number:02x}-0000-4000-8000-0000000000{number:02x}"
        ET.SubElement(nvml, "info", name="GPUModel", value=model)
        ET.SubElement(nvml, "info", name="NVIDIAUUID", value=uuid)
        self.gpus.append(nvml)

    def nvswitches(self, megabytes):
        """Joins every GPU to a switch for each bandwidth."""
        ends = list(self.gpus)
        for number in range(len(megabytes)):
            place = {"pci_busid": f"0000:{0xC0 + number:02x}:00.0", "subtype": "NVSwitch"}
            kind = "0680 [10de:22a3] [0000:0000] a1"
            ends.append(self.add(self.host_bridge(0), "PCIDev", pci_type=kind, **place))
        count = len(self.gpus)
        values = [
            megabytes[max(a, b) - count] if (a < count) != (b < count) else 0
            for a, b in itertools.product(range(len(ends)), repeat=2)
        ]
        names = [f"{end.get('type')}:{end.get('gp_index')}" for end in ends]
        heading = {"nbobjs": str(len(ends)), "kind": "25", "name": "NVLinkBandwidth"}
        matrix = ET.SubElement(self.root, "distances2hetero", heading)
        for tag, items in (("indexes", names), ("u64values", values)):
            text = "".join(f"{item} " for item in items)
            ET.SubElement(matrix, tag, length=str(len(text))).text = text

    def text(self):
        ET.indent(self.root)
        body = ET.tostring(self.root, encoding="unicode").replace(" />", "/>")
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def h100x8():
    """An HGX board: 18 links from each GPU, spread over four switches."""
    made = Description("hgx", sockets=2, cores=8)
    for number in range(8):
        made.gpu(made.ports(made.host_bridge(number // 4), 3), "NVIDIA H100 80GB HBM3")
    made.nvswitches([100000, 125000, 125000, 100000])
    return made.text()


def nvl72_tray():
    """As hwloc records one of the 18 trays: it drops links to switches that are not on the bus."""
    made = Description("tray", sockets=2, cores=72)
    for number in range(4):
        made.gpu(made.ports(made.host_bridge(number // 2), 1), "NVIDIA GB200")
    return made.text()


def nvl72_rack(gpus=72):
    """The rack as one machine: a link from each GPU to each of 18 switches."""
    made = Description("rack", sockets=(gpus + 1) // 2, cores=2)
    for number in range(gpus):
        made.gpu(made.ports(made.host_bridge(number // 2), 1), "NVIDIA GB200")
    made.nvswitches([50000] * 18)
    return made.text()


def pcie_box(model="NVIDIA L40S"):
    """GPUs 0 and 1 share a switch, 2 is one switch further, 3 has a root port of their host bridge,
    4 another host bridge, and 5 the other socket."""
    made = Description("box", sockets=2, cores=4)
    host_bridge = made.host_bridge(0)
    switch = made.ports(host_bridge, 2)
    for parent, depth in ((switch, 1), (switch, 1), (switch, 3), (host_bridge, 1)):
        made.gpu(made.ports(parent, depth), model)
    for socket in (0, 1):
        made.gpu(made.ports(made.host_bridge(socket), 1), model)
    return made.text()
