use std::fs;

use super::*;

const MLX5_SENT: &str = "infiniband/mlx5_0/ports/1/counters/port_xmit_packets";
const SOFT_ROCE_SENT: &str = "infiniband/soft/ports/1/hw_counters/sent_pkts";

/// A node with an adapter of each kind, whose counters all stand at 1000.
struct Sysfs(tempfile::TempDir);

impl Sysfs {
    fn new() -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        for (number, name) in ["mlx5_0", "efa_0", "efa_old", "soft", "bare"].into_iter().enumerate() {
            sysfs.write(&format!("infiniband_verbs/uverbs{number}/ibdev"), name);
            sysfs.write(&format!("infiniband/{name}/ports/1/state"), "4: ACTIVE");
        }
        sysfs.write("infiniband/soft/parent", "eth0");
        for (folder, names) in [
            ("mlx5_0/ports/1/counters", ["port_xmit_packets", "port_rcv_packets"]),
            ("mlx5_0/ports/2/counters", ["port_xmit_packets", "port_rcv_packets"]),
            ("hfi1_0/ports/1/counters", ["port_xmit_packets", "port_rcv_packets"]),
            ("efa_0/ports/1/hw_counters", ["tx_pkts", "rx_pkts"]),
            ("efa_old/hw_counters", ["tx_pkts", "rx_pkts"]),
            ("soft/ports/1/hw_counters", ["sent_pkts", "rcvd_pkts"]),
        ] {
            for name in names {
                sysfs.write(&format!("infiniband/{folder}/{name}"), "1000");
            }
        }
        for class in 0..8 {
            for way in ["sent", "recv"] {
                sysfs.write(&format!("cxi/cxi0/device/telemetry/hni_pkts_{way}_by_tc_{class}"), "1000@17.5");
            }
        }
        sysfs
    }

    fn write(&self, file: &str, line: &str) {
        let path = self.0.path().join("class").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{line}\n")).unwrap();
    }

    fn ports(&self, held: &str) -> Ports {
        Ports::start(self.0.path(), &paths(held))
    }
}

fn paths(names: &str) -> BTreeSet<PathBuf> {
    names.split(' ').map(|name| Path::new("/dev").join(name)).collect()
}

fn packets(ports: &mut Ports, held: &str) -> Result<u64, String> {
    ports.unattributed_packets(&paths(held), true).map_err(|cause| format!("{cause:#}"))
}

#[test]
fn a_job_without_an_adapter_is_not_transferring() {
    let devices = paths("null infiniband/rdma_cm hfi1_gdr cxi_sbl");
    let answer = Fabrics::start(&[1], &devices).is_transferring(&[1], &devices, |packets| packets > 0);
    assert_eq!(answer, Reading::Known(false));
}

#[test]
fn packets_are_counted_on_each_kind_of_adapter_for_its_holders_only() {
    for (held, file, line) in [
        ("infiniband/uverbs0", MLX5_SENT, "1070"),
        ("infiniband/uverbs0", "infiniband/mlx5_0/ports/2/counters/port_rcv_packets", "1070"),
        ("infiniband/uverbs1", "infiniband/efa_0/ports/1/hw_counters/rx_pkts", "1070"),
        ("infiniband/uverbs2", "infiniband/efa_old/hw_counters/tx_pkts", "1070"),
        ("hfi1_0", "infiniband/hfi1_0/ports/1/counters/port_rcv_packets", "1070"),
        ("cxi0 (deleted)", "cxi/cxi0/device/telemetry/hni_pkts_recv_by_tc_7", "1070@19.25"),
    ] {
        let sysfs = Sysfs::new();
        let devices = BTreeSet::from([Path::new("/dev").join(held)]);
        let mut ports = Ports::start(sysfs.0.path(), &devices);
        let mut neighbour = sysfs.ports("infiniband/uverbs3");
        sysfs.write(file, line);
        assert_eq!(ports.unattributed_packets(&devices, true).unwrap(), 70, "{file}");
        assert_eq!(ports.unattributed_packets(&devices, true).unwrap(), 0, "{file}");
        assert_eq!(neighbour.unattributed_packets(&paths("infiniband/uverbs3"), false).unwrap(), 0);
    }
}

#[test]
fn an_adapter_without_counters_is_unknown() {
    let sysfs = Sysfs::new();
    for held in ["infiniband/uverbs4", "infiniband/uverbs9", "hfi1_1", "hfi1", "cxi1", "kgni0", "ipath", "bxi/bxi0"] {
        assert!(packets(&mut sysfs.ports(held), held).unwrap_err().contains("cannot be read"), "{held}");
    }
}

#[test]
fn a_counter_that_is_full_or_reset_or_no_number_is_unknown() {
    for (line, cause) in [("4294967295", "is full"), ("3", "was reset"), ("N/A (no PMA)", "no counters")] {
        let sysfs = Sysfs::new();
        let mut ports = sysfs.ports("infiniband/uverbs0");
        sysfs.write(MLX5_SENT, line);
        assert!(packets(&mut ports, "infiniband/uverbs0").unwrap_err().contains(cause), "{line}");
    }
}

#[test]
fn an_adapter_counts_in_the_periods_in_which_it_is_opened_and_closed() {
    let sysfs = Sysfs::new();
    let mut ports = sysfs.ports("null");
    assert!(packets(&mut ports, "infiniband/uverbs0").unwrap_err().contains("just opened"));
    sysfs.write(MLX5_SENT, "1500");
    assert_eq!(packets(&mut ports, "null"), Ok(500));
    sysfs.write(MLX5_SENT, "2000");
    assert_eq!(packets(&mut ports, "null"), Ok(0));
}

#[test]
fn on_soft_roce_the_port_counts_only_if_the_queue_pairs_cannot_be_listed() {
    let sysfs = Sysfs::new();
    let devices = paths("infiniband/uverbs3");
    let mut ports = sysfs.ports("infiniband/uverbs3");
    sysfs.write(SOFT_ROCE_SENT, "1500");
    assert_eq!(ports.unattributed_packets(&devices, true).unwrap(), 0);
    sysfs.write(SOFT_ROCE_SENT, "1700");
    assert_eq!(ports.unattributed_packets(&devices, false).unwrap(), 200);
}
