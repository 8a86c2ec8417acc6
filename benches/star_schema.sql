-- The 13 queries of the Star Schema Benchmark, on tables derived from TPC-H by the SQL below.
-- The tables have that benchmark's sizes at scale factor 30, but not its generator's rows.
CREATE VIEW places AS
SELECT n_nationkey AS place, n_name, r_name FROM tpch('nation', 1) JOIN tpch('region', 1) ON n_regionkey = r_regionkey;

CREATE TABLE customer AS
SELECT c_custkey, rpad(n_name, 9) || (c_custkey % 10) AS c_city, n_name AS c_nation, r_name AS c_region
FROM places JOIN tpch('customer', 6) ON c_nationkey = place;

CREATE TABLE supplier AS
SELECT s_suppkey, rpad(n_name, 9) || (s_suppkey % 10) AS s_city, n_name AS s_nation, r_name AS s_region
FROM places JOIN tpch('supplier', 6) ON s_nationkey = place;

CREATE TABLE part AS
SELECT p_partkey, 'MFGR#' || substr(p_brand, 7, 1) AS p_mfgr, 'MFGR#' || substr(p_brand, 7) AS p_category,
       'MFGR#' || substr(p_brand, 7) || (p_partkey % 40 + 1) AS p_brand1
FROM tpch('part', 5);

CREATE TABLE dates AS
SELECT CAST(to_char(day, '%Y%m%d') AS INT) AS d_datekey, extract(year FROM day) AS d_year,
       CAST(to_char(day, '%Y%m') AS INT) AS d_yearmonthnum, to_char(day, '%b%Y') AS d_yearmonth,
       extract(week FROM day) AS d_weeknuminyear
FROM (SELECT unnest(generate_series(DATE '1992-01-01', DATE '1998-12-31', INTERVAL '1 day')) AS day);

CREATE TABLE lineorder AS
SELECT o_custkey % 900000 + 1 AS lo_custkey, l_partkey % 1000000 + 1 AS lo_partkey, l_suppkey % 60000 + 1 AS lo_suppkey,
       CAST(extract(year FROM o_orderdate) * 10000 + extract(month FROM o_orderdate) * 100 + extract(day FROM o_orderdate) AS INT) AS lo_orderdate,
       CAST(l_quantity AS INT) AS lo_quantity, CAST(l_extendedprice * 100 AS BIGINT) AS lo_extendedprice,
       CAST(l_discount * 100 AS INT) AS lo_discount, CAST(l_extendedprice * (1 - l_discount) * 100 AS BIGINT) AS lo_revenue,
       CAST(l_extendedprice * 60 / l_quantity AS BIGINT) AS lo_supplycost
FROM tpch('orders', 30) JOIN tpch('lineitem', 30) ON o_orderkey = l_orderkey;

SELECT * FROM bwd_decompose('lineorder');
SELECT * FROM bwd_decompose('customer');
SELECT * FROM bwd_decompose('supplier');
SELECT * FROM bwd_decompose('part');
SELECT * FROM bwd_decompose('dates');

-- Q1.1
SELECT sum(lo_extendedprice * lo_discount) AS revenue
FROM lineorder, dates
WHERE lo_orderdate = d_datekey AND d_year = 1993 AND lo_discount BETWEEN 1 AND 3 AND lo_quantity < 25 /* vary */;

-- Q1.2
SELECT sum(lo_extendedprice * lo_discount) AS revenue
FROM lineorder, dates
WHERE lo_orderdate = d_datekey AND d_yearmonthnum = 199401 /* vary */ AND lo_discount BETWEEN 4 AND 6
  AND lo_quantity BETWEEN 26 AND 35;

-- Q1.3
SELECT sum(lo_extendedprice * lo_discount) AS revenue
FROM lineorder, dates
WHERE lo_orderdate = d_datekey AND d_weeknuminyear = 6 /* vary */ AND d_year = 1994 AND lo_discount BETWEEN 5 AND 7
  AND lo_quantity BETWEEN 26 AND 35;

-- Q2.1
SELECT sum(lo_revenue) AS revenue, d_year, p_brand1
FROM lineorder, dates, part, supplier
WHERE lo_orderdate = d_datekey AND lo_partkey = p_partkey AND lo_suppkey = s_suppkey
  AND p_category = 'MFGR#12' AND s_region = 'AMERICA'
GROUP BY d_year, p_brand1
ORDER BY d_year, p_brand1;

-- Q2.2
SELECT sum(lo_revenue) AS revenue, d_year, p_brand1
FROM lineorder, dates, part, supplier
WHERE lo_orderdate = d_datekey AND lo_partkey = p_partkey AND lo_suppkey = s_suppkey
  AND p_brand1 BETWEEN 'MFGR#2221' /* vary */ AND 'MFGR#2228' /* vary */ AND s_region = 'ASIA'
GROUP BY d_year, p_brand1
ORDER BY d_year, p_brand1;

-- Q2.3
SELECT sum(lo_revenue) AS revenue, d_year, p_brand1
FROM lineorder, dates, part, supplier
WHERE lo_orderdate = d_datekey AND lo_partkey = p_partkey AND lo_suppkey = s_suppkey
  AND p_brand1 = 'MFGR#2221' /* vary */ AND s_region = 'EUROPE'
GROUP BY d_year, p_brand1
ORDER BY d_year, p_brand1;

-- Q3.1
SELECT c_nation, s_nation, d_year, sum(lo_revenue) AS revenue
FROM customer, lineorder, supplier, dates
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_orderdate = d_datekey
  AND c_region = 'ASIA' AND s_region = 'ASIA' AND d_year BETWEEN 1992 AND 1997
GROUP BY c_nation, s_nation, d_year
ORDER BY d_year, revenue DESC;

-- Q3.2
SELECT c_city, s_city, d_year, sum(lo_revenue) AS revenue
FROM customer, lineorder, supplier, dates
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_orderdate = d_datekey
  AND c_nation = 'UNITED STATES' AND s_nation = 'UNITED STATES' AND d_year BETWEEN 1992 AND 1997
GROUP BY c_city, s_city, d_year
ORDER BY d_year, revenue DESC;

-- Q3.3
SELECT c_city, s_city, d_year, sum(lo_revenue) AS revenue
FROM customer, lineorder, supplier, dates
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_orderdate = d_datekey
  AND c_city IN ('UNITED KI0' /* vary */, 'UNITED KI9') AND s_city IN ('UNITED KI0' /* vary */, 'UNITED KI9')
  AND d_year BETWEEN 1992 AND 1997
GROUP BY c_city, s_city, d_year
ORDER BY d_year, revenue DESC;

-- Q3.4
SELECT c_city, s_city, d_year, sum(lo_revenue) AS revenue
FROM customer, lineorder, supplier, dates
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_orderdate = d_datekey
  AND c_city IN ('UNITED KI0' /* vary */, 'UNITED KI9') AND s_city IN ('UNITED KI0' /* vary */, 'UNITED KI9')
  AND d_yearmonth = 'Dec1997'
GROUP BY c_city, s_city, d_year
ORDER BY d_year, revenue DESC;

-- Q4.1
SELECT d_year, c_nation, sum(lo_revenue - lo_supplycost) AS profit
FROM dates, customer, supplier, part, lineorder
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_partkey = p_partkey AND lo_orderdate = d_datekey
  AND c_region = 'AMERICA' AND s_region = 'AMERICA' AND p_mfgr IN ('MFGR#1', 'MFGR#2')
GROUP BY d_year, c_nation
ORDER BY d_year, c_nation;

-- Q4.2
SELECT d_year, s_nation, p_category, sum(lo_revenue - lo_supplycost) AS profit
FROM dates, customer, supplier, part, lineorder
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_partkey = p_partkey AND lo_orderdate = d_datekey
  AND c_region = 'AMERICA' AND s_region = 'AMERICA' AND d_year IN (1997, 1998) AND p_mfgr IN ('MFGR#1', 'MFGR#2')
GROUP BY d_year, s_nation, p_category
ORDER BY d_year, s_nation, p_category;

-- Q4.3
SELECT d_year, s_city, p_brand1, sum(lo_revenue - lo_supplycost) AS profit
FROM dates, customer, supplier, part, lineorder
WHERE lo_custkey = c_custkey AND lo_suppkey = s_suppkey AND lo_partkey = p_partkey AND lo_orderdate = d_datekey
  AND c_region = 'AMERICA' AND s_nation = 'UNITED STATES' AND d_year IN (1997, 1998) AND p_category = 'MFGR#14'
GROUP BY d_year, s_city, p_brand1
ORDER BY d_year, s_city, p_brand1;
