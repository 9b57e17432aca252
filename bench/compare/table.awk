# Rows of "peer setting collective ranks bytes onehop_us mpi_us ratio" become the table. Each peer is
# shown at the setting where onehop's lead is least, beside onehop's time in that same run.

function size(bytes) {
    if (bytes >= 1048576)
        return bytes / 1048576 " MiB"
    return bytes >= 1024 ? bytes / 1024 " KiB" : bytes " B"
}

function microseconds(time) {
    return sprintf(time < 10 ? "%.2f" : time < 100 ? "%.1f" : "%.0f", time)
}

function pair(row, peer) {
    if (!((row, peer) in ratio))
        return sprintf("%-35s", "not run")
    return sprintf("%8s %9s  %-15s", microseconds(ours[row, peer]),
                   microseconds(theirs[row, peer]), setting[row, peer])
}

{
    row = sprintf("%-15s %5d %8s", $3, $4, size($5))
    if (!(row in least))
        rows[++count] = row
    if (!(row in least) || $8 < least[row])
        least[row] = $8
    if (!((row, $1) in ratio) || $8 < ratio[row, $1]) {
        setting[row, $1] = $2
        ours[row, $1] = $6
        theirs[row, $1] = $7
        ratio[row, $1] = $8
    }
}

END {
    print "Microseconds a call. The ratio is the faster MPI's time over onehop's, in the same run."
    printf "%-15s %5s %8s %6s | %8s %9s  %-15s | %8s %9s  %s\n", "collective", "ranks", "size",
           "ratio", "onehop", "Open MPI", "setting", "onehop", "MPICH", "setting"
    for (i = 1; i <= count; i++)
        printf "%s %5.1fx | %s | %s\n", rows[i], least[rows[i]], pair(rows[i], "openmpi"),
               pair(rows[i], "mpich")
}
