"""The constants of the GPU's cost model, which `costs` applies."""

from typing import NamedTuple


class Weights(NamedTuple):
    """What each thing that a kernel does adds to its predicted time.

    The defaults were fitted on an H200. `tools/fit_gpu_costs.py` times tiles on a GPU, says how
    well these weights choose among them, and fits new ones.
    """

    # Instructions that one thread issues for its tile. A register is 4 bytes of the rule's state.
    tile: float = 23
    """Finding the tile's coordinates."""
    loop: float = 40
    """Setting up the loop over one dimension's taps."""
    iteration: float = 25
    """One iteration of such a loop."""
    store: float = 4.6
    """Finishing one target and storing it."""
    global_address: float = 6.0
    """The address of one load from global memory."""
    shared_address: float = 1.4
    """The address of one load from shared memory."""
    word_load: float = 0.5
    """Aligning a word that holds several narrow elements."""
    read: float = 0.7
    """Turning a loaded source into one register."""
    masked_read: float = 2
    """The extra for a register whose source may be padding."""
    packed_read: float = 3.6
    """The extra for a register that holds both a value and its index."""
    combine: float = 0.75
    """Combining one register, for an associative rule whose state has one field."""
    combine_fields: float = 1.1
    """The same if the state has several fields."""
    combine_in_order: float = 1.5
    """The same for a rule that is not associative."""
    combine_vectors_in_order: float = 2.6
    """The same for such a rule on vectors."""
    long_code: float = 1e-4
    """The share by which all of the above grow, for each register operation in the code."""

    # Instructions that one block issues to copy its block tile to and from shared memory.
    copy_thread: float = 6.0
    """For each thread."""
    copy_byte: float = 0.94
    """For each byte."""
    copy_run_chunk: float = 10
    """The extra for each chunk of an operand that lies in several runs."""
    copy_element: float = 72
    """For each element that is copied singly, at the ends of a result's unaligned run."""

    # The time of the load/store unit for one access by a warp, in instructions.
    global_load_line: float = 1.3
    """For each cache line that a load touches."""
    global_store_sector: float = 5.5
    """For each sector that a store touches."""
    shared_load_cycle: float = 3.2
    """For each word that a load takes from its busiest bank."""
    shared_store_cycle: float = 3.6
    """The same for a store."""

    # The time of global memory, over that of a copy.
    direct_halo: float = 0.22
    """For sources that neighbouring blocks both load, as a share of the traffic."""
    shared_halo: float = 0.19
    """The same where blocks load them into shared memory."""
    wasted_load: float = 0.4
    """For bytes that a warp loads only because they share a sector, as a share of the traffic."""
    wasted_store: float = 1
    """The same for stores."""
    direct_code: float = 1.7e-4
    """For each register operation in a direct kernel: long code leaves few warps to hide loads."""
    run_bytes: float = 14
    """The bytes of traffic that starting one contiguous run of a block tile is worth."""
    unaligned_run_bytes: float = 36
    """The same for a result's run that is not made of whole chunks."""

    # Occupancy and latency.
    base_registers: float = 40
    """The registers that every thread needs."""
    live_registers: float = 1.1
    """The registers that it needs for each register of live state."""
    instruction_cycles: float = 4.2
    """The cycles from one of a thread's instructions to its next."""
    copy_cycles: float = 1900
    """The cycles that a block waits for its sources to arrive in shared memory."""

    # The whole.
    instruction_bytes: float = 0.143
    """The bytes that a copy moves for each SM while the SM issues one thread's instruction."""
    norm: float = 3.4
    """The limits combine in a p-norm with this p: two that are nearly met cost more than one."""
    few_blocks: float = 0.12
    """The share by which a kernel slows down if only three blocks fit in shared memory."""
    chain: float = 1.07
    """The factor on a kernel of two passes."""
    narrow_loads: float = 1.15
    """The factor on a direct kernel whose loads have fewer than 8 bytes."""

    # Preferences. They steer the choice of a kernel, and are no part of its predicted time.
    default_tile: float = 0.97
    """The factor on the default tile, since sizes that share a tile share a generic kernel."""
    vector_margin: float = 1.12
    """A direct kernel with vectors is chosen even if its estimate is higher by this factor."""
    growth_run_bytes: float = 29
    """The bytes that one more run is worth when choosing along which dimension a block grows."""


PREFERENCES = ("default_tile", "vector_margin", "growth_run_bytes")
"""The weights that timings do not determine."""
