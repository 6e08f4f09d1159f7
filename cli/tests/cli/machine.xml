<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<!-- An invented machine: one GPU on a switch with two NICs, and another with a NIC on the same CPU. -->
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x000000ff,,0x000000ff" nodeset="0x00000003">
    <info name="HostName" value="node1"/>
    <object type="Package" os_index="0" cpuset="0x0000000f,,0x0000000f" nodeset="0x00000001">
      <object type="NUMANode" os_index="0" cpuset="0x0000000f,,0x0000000f" nodeset="0x00000001"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[10-15]">
        <object type="Bridge" bridge_type="1-1" pci_busid="0000:10:00.0" pci_type="0604 [8086:352a] [0000:0000] 04">
          <object type="Bridge" bridge_type="1-1" pci_busid="0000:11:00.0" pci_type="0604 [1000:c030] [0000:0000] b0">
            <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:00.0" pci_type="0604 [1000:c030] [0000:0000] b0">
              <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00" pci_link_speed="31.507692">
                <object type="OSDev" name="ib1" osdev_type="2"/>
                <object type="OSDev" name="mlx5_1" osdev_type="3"/>
              </object>
            </object>
            <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:01.0" pci_type="0604 [1000:c030] [0000:0000] b0">
              <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00" pci_link_speed="31.507692">
                <object type="OSDev" name="mlx5_0" osdev_type="3"/>
              </object>
            </object>
            <object type="Bridge" bridge_type="1-1" pci_busid="0000:12:02.0" pci_type="0604 [1000:c030] [0000:0000] b0">
              <object type="PCIDev" pci_busid="0000:15:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1" pci_link_speed="63.015385"/>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x000000f0,,0x000000f0" nodeset="0x00000002">
      <object type="NUMANode" os_index="1" cpuset="0x000000f0,,0x000000f0" nodeset="0x00000002"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[80-80]">
        <object type="PCIDev" pci_busid="0000:80:01.0" pci_type="0380 [1002:740c] [1002:0b0c] 01" pci_link_speed="31.507692"/>
      </object>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[90-90]">
        <object type="PCIDev" pci_busid="0000:90:01.0" pci_type="0207 [15b3:1017] [15b3:0007] 00" pci_link_speed="15.753846">
          <object type="OSDev" name="mlx5_2" osdev_type="3"/>
        </object>
      </object>
    </object>
  </object>
</topology>
